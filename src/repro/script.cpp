#include "repro/script.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "repro/script_pieces.hpp"

namespace attn {
namespace {

constexpr size_t kMostEarlierCalls = 4;
constexpr int64_t kMostScores = 1 << 27;  // Beyond it, a plain fp64 reference has no room.

constexpr const char* kSoil = R"(def soil():
    """Leaves NaN in the memory that the allocator hands out next."""
    [torch.full((2**n,), -1, dtype=torch.int8, device=device) for n in range(9, 25) for _ in range(8)]
)";

constexpr const char* kHide = R"(def hide(*tensors):
    """Overwrites them, and returns a function that queues a copy of their values back."""
    saved = [(x.untyped_storage(), x.untyped_storage().clone()) for x in tensors]
    for storage, _ in saved:
        storage.fill_(0)
    torch.cuda.synchronize()
    return lambda: [storage.copy_(copy, non_blocking=True) for storage, copy in saved]
)";

constexpr const char* kReadMask = R"(def read_mask(function):
    """With Q = 0, and V marking one key in each column, the output shows which keys a row used."""
    marks = torch.eye(k.shape[2], k.shape[2] + v.shape[3], device=device).split(v.shape[3], 1)[:-1]
    parts = [function(q * 0, k, x.to(v.dtype).repeat(*v.shape[:2], 1, 1)) for x in marks]
    return torch.cat(parts, 3)[..., : k.shape[2]] != 0
)";

constexpr const char* kJudgeDropout = R"(keep = 1
visible = read_mask(lambda *inputs: reference(*(x.double().requires_grad_() for x in inputs)))
keep = read_mask(call)
assert torch.equal(keep, read_mask(call)), "one seed gives two masks"
share = 1 - keep[visible].double().mean()
assert abs(share - {0}) < 1 / 256 + 4 * ({0} / visible.sum()).sqrt(), f"dropout removes {{share:.1%}}"
for axis, name in enumerate(("batch entries", "heads", "rows")):
    both = visible & visible.roll(1, axis)
    agreeing = (keep == keep.roll(1, axis))[both].double().mean()
    assert keep.shape[axis] == 1 or not agreeing > 1 - share * (1 - share), f"{{name}} share their mask"
)";

constexpr const char* kCompare = R"(def wrong(name, actual, exact, usual):
    error, usual, size = (x.abs().max().item() if x.numel() else 0.0 for x in (
        (actual - exact).masked_fill({}, 0), (usual - exact).nan_to_num(), exact.nan_to_num()
    ))
    if not error <= {}:
        print(f"{{name}}: largest error {{error:.3g}}, where rounding gives {{usual:.3g}} and values reach {{size:.3g}}")
        return True
)";

std::string indented(const std::string& text) {
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    if ((i == 0 || text[i - 1] == '\n') && text[i] != '\n') result += "    ";
    result += text[i];
  }
  return result;
}

/// A guard page shows what PyTorch's allocator hides, so the script needs a tool to show it.
std::string header(const Trial& trial, const ScriptRequest& request) {
  std::string text = fmt::format("# {}\n# {}\n", script::quoted(request.headline), describe(trial.problem()));
  if (request.code == Code::out_of_bounds || request.code == Code::stale_read) {
    text += request.on_gpu ? "# A stray access may show only under: PYTORCH_NO_CUDA_MEMORY_CACHING=1 "
                             "compute-sanitizer --padding 4096 --error-exitcode 1 python\n"
                           : "# A stray access may show only under: valgrind python\n";
  }
  return text + fmt::format("{}import torch\n\ndevice = \"{}\"\ntorch.manual_seed(0)\n",
                            trial.subject.source ? "import h5py\n" : "", request.on_gpu ? "cuda" : "cpu");
}

std::string earlier_call(Trial earlier, const std::string& attention, const ScriptRequest& request) {
  const Problem& p = earlier.problem();
  earlier.poison[Area::slots] = Poison::kLeftAlone;
  earlier.subject.source.reset();
  return "def earlier_call():\n" +
         indented(fmt::format("{}\n{}out = attention(q, k, v{})\n{}", attention,
                              script::inputs_source(earlier, request.case_file), script::further_arguments(p),
                              p.backward ? "torch.autograd.grad(out, (q, k, v), dout)\n" : "")) +
         "\n\nearlier_call()\n";
}

/// The function `run()`, which returns out and the gradients.
std::string run_source(const Trial& trial, bool soiled) {
  const std::string soil = soiled ? "soil()\n" : "";
  const auto late = [&](const char* tensors) {
    return trial.launch != Launch::late_producer
               ? ""
               : fmt::format("restore = hide({})\ntorch.cuda._sleep(10**8)\nrestore()\n", tensors);
  };
  std::string body;
  if (trial.launch != Launch::plain) {
    body = "call(q, k, v)  # Warms up.\ntorch.cuda.synchronize()\n";
    body += "torch.cuda.set_stream(torch.cuda.Stream())\n";
  }
  if (trial.launch == Launch::graph) {
    body += R"(restore = hide(q, k, v)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    out = call(q, k, v)
restore()
graph.replay()
)";
  } else {
    // The copy is what the next work on the stream would read.
    body += soil + late("q, k, v") + "out = call(q, k, v)" + (late("").empty() ? "\n" : ".clone()\n");
  }
  body += trial.problem().backward
              ? soil + late("dout") + "return out, *torch.autograd.grad(out, (q, k, v), dout)\n"
              : "return (out,)\n";
  return "def run():\n" + indented(body);
}

std::string plain_source(const Problem& p) {
  std::string body = fmt::format("inputs = [x.detach().to(dtype).contiguous(){} for x in (q, k, v)]\n",
                                 p.backward ? ".requires_grad_()" : "");
  body += "out = reference(*inputs)\n";
  body += p.backward ? "return out, *torch.autograd.grad(out, inputs, dout.to(dtype))\n" : "return (out,)\n";
  return "def plain(dtype):\n" + indented(body);
}

std::string compare_source(const Problem& p, Code code) {
  std::string ignored = "actual.isnan() & exact.isnan()";
  if (code != Code::nan_swallowed) ignored = "exact.isnan()";
  if (!p.cu_seqlens_q.empty()) ignored += " | (name == \"out\" and unused(actual, rows_of))";
  // Inputs that overflow a kernel also magnify its rounding, which is not the finding.
  return fmt::format(kCompare, ignored,
                     code == Code::non_finite_output
                         ? "1e30"
                         : "max(3 * usual, torch.finfo(actual.dtype).eps * size) + 1e-5");
}

/// The statements that end the script, and what they call.
std::vector<std::string> verdict(const Trial& trial, Code code, bool on_gpu) {
  const Problem& p = trial.problem();
  if (code == Code::launch_failed || code == Code::hang || code == Code::crash || code == Code::out_of_bounds)
    return {"[x.cpu() for x in run()]\n"};
  if (code == Code::invalid_output)
    return {"assert run()[0].cpu().shape == (*q.shape[:3], v.shape[3]), \"out has the wrong shape\"\n"};
  if (code == Code::input_modified) {
    return {
        "before = [x.clone() for x in (q, k, v)]\nrun()\n"
        "assert all(map(torch.equal, before, (q, k, v))), \"the call changed an input\"\n"};
  }
  if (code == Code::bad_dropout && !p.ragged())
    return {script::reference_source(p), kReadMask, fmt::format(kJudgeDropout, p.dropout)};
  if ((p.dropout > 0 && p.ragged()) || count_of(p.shape_of(Role::dropout_keep)) > kMostScores)
    return {"assert all(x.isfinite().all() for x in run()), \"a result is not finite\"\n"};

  std::vector blocks{script::reference_source(p), plain_source(p), compare_source(p, code)};
  // Without the wait, a fault on the device would surface in the reference.
  std::string end = on_gpu ? "results = run()\ntorch.cuda.synchronize()\n" : "results = run()\n";
  if (code == Code::history_dependent) {
    end += "assert results[0].data_ptr() != run()[0].data_ptr(), \"two calls return the same memory\"\n";
  }
  if (p.dropout > 0) {
    blocks.emplace_back(kReadMask);
    end += "keep = read_mask(call)\n";
  }
  const std::string names = p.backward ? R"(["out", "dq", "dk", "dv"])" : R"(["out"])";
  end += "exact, usual = plain(torch.float64), plain(torch.float32)\n";
  const std::string judge =
      fmt::format("if any(list(map(wrong, {}, results, exact, usual))):\n    raise SystemExit(1)\n", names);
  end += trial.reruns.count == 0 ? judge
                                 : fmt::format("for _ in range({}):\n{}    results = run()\n",
                                               std::max<int64_t>(trial.reruns.count, 1000), indented(judge));
  blocks.push_back(end);
  return blocks;
}

}  // namespace

std::optional<std::string> standalone_script(const Trial& trial, const ScriptRequest& request) {
  if (trial.earlier.size() > kMostEarlierCalls || (trial.launch != Launch::plain && !request.on_gpu))
    return std::nullopt;
  const Problem& p = trial.problem();
  std::vector<std::string> calls;
  for (const Trial& earlier : trial.earlier) {
    const std::string attention = request.source_of(earlier);
    // What stands before the function loads the kernel, which must keep its state from call to call.
    const size_t function = attention.find("def attention(");
    if (function == std::string::npos) return std::nullopt;
    calls.push_back(earlier_call(earlier, attention.substr(function), request));
  }
  const std::string attention = request.source_of(trial);
  if (attention.empty()) return std::nullopt;
  calls.push_back(script::inputs_source(trial, request.case_file));

  std::vector blocks{header(trial, request), attention};
  if (std::ranges::any_of(calls, [](const std::string& text) { return text.find("place(") != text.npos; }))
    blocks.push_back(script::place_source());
  if (p.ragged()) blocks.push_back(script::sequences_source(p));
  blocks.insert(blocks.end(), calls.begin(), calls.end());
  blocks.push_back(
      fmt::format("def call(q, k, v):\n    return attention(q, k, v{})\n", script::further_arguments(p)));
  const bool soiled = request.code == Code::unwritten_output ||
                      (trial.poison[Area::own_memory] > 0 && request.code != Code::out_of_bounds);
  if (soiled) blocks.emplace_back(kSoil);
  if (trial.launch != Launch::plain) blocks.emplace_back(kHide);
  blocks.push_back(run_source(trial, soiled));
  for (const std::string& block : verdict(trial, request.code, request.on_gpu)) blocks.push_back(block);
  return fmt::format("{}print(\"no fault shows\")\n", fmt::join(blocks, "\n\n"));
}

}  // namespace attn
