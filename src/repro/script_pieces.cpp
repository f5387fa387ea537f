#include "repro/script_pieces.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

namespace attn::script {
namespace {

const char* torch_name(DType dtype) {
  return std::array{"float32", "float16", "bfloat16", "float8_e4m3fn", "bool", "int32", "float64"}.at(
      static_cast<size_t>(dtype));
}

std::string mask_of(const Distribution& d, const std::string& name) {
  const std::string key = fmt::format("torch.arange({}.shape[3], device=device)", name);
  const std::string row = fmt::format("torch.arange({}.shape[2], device=device)[:, None]", name);
  switch (d.mask) {
    case MaskPattern::random:
      return fmt::format("(torch.rand_like({}) < 0.25) & ({} > 0)", name, key);
    case MaskPattern::causal:
      return fmt::format("{} > {}", key, row);
    case MaskPattern::last_keys:
      return fmt::format("{} >= {}", key, d.mask_edge);
    case MaskPattern::first_keys:
      return fmt::format("{} < {}", key, d.mask_edge);
    default:
      return fmt::format("{} % 8 == 1", row);
  }
}

std::string draw(const std::string& name, const Dims& size, const Distribution& d) {
  std::string text =
      fmt::format("{} = torch.{}({}, device=device)", name,
                  d.kind == Distribution::Kind::uniform ? "rand" : "randn", fmt::join(size, ", "));
  if (d.scale != 1) text += fmt::format(" * {}", d.scale);
  if (d.offset != 0) text += fmt::format(" + {}", d.offset);
  text += '\n';
  if (d.row_period > 0)
    text += fmt::format("{0} = {0}[:, :, torch.arange({1}) % {2}]\n", name, size[kRow], d.row_period);
  if (d.outlier_scale != 0)
    text += fmt::format("{0}[torch.rand_like({0}) < 1 / 1024] *= {1}\n", name, d.outlier_scale);
  if (d.fix_column_0) {
    text += fmt::format("{}[..., 0] = {}", name, d.column_0);
    text += d.column_0_slope == 0
                ? "\n"
                : fmt::format(" + {} * torch.arange({}, device=device)\n", d.column_0_slope, size[kRow]);
  }
  if (d.mask != MaskPattern::none) {
    // As a double, since the shortest digits of the lowest float lie beyond it.
    const double value = d.masked_value;
    text += fmt::format("{}.masked_fill_({}, {})\n", name, mask_of(d, name),
                        std::isinf(value) ? "-torch.inf" : fmt::to_string(value));
  }
  return text;
}

std::string input_source(const Trial& trial, Role role, const std::string& case_file) {
  const Case& subject = trial.subject;
  const TensorView view = view_of(trial, role);
  const std::string name(name_of(role));
  std::string text = subject.source
                         ? fmt::format(
                               "{0} = torch.tensor(h5py.File({1})[\"{0}\"].astype(\"f4\")[...], "
                               "device=device).expand({2}).clone()\n",
                               name, quoted(case_file), fmt::join(view.size, ", "))
                         : draw(name, view.size, distribution_of(subject.problem, subject.recipe, role));
  if (subject.nan && subject.nan->role == role)
    text += fmt::format("{}[{}] = torch.nan\n", name, fmt::join(subject.nan->index, ", "));
  const int slots = trial.poison[Area::slots];
  if (subject.problem.ragged() && slots > 0 && role <= Role::dout) {
    text += fmt::format("{0}.masked_fill_(unused({0}, {1}), {2})\n", name,
                        role == Role::k || role == Role::v ? "keys_of" : "rows_of",
                        slots == kNanPoison ? "torch.nan" : "400");
  }
  const std::string values = fmt::format("{}.to(torch.{})", name, torch_name(view.dtype));
  const int64_t offset = site_of(trial, role).offset % 4096;
  // A kernel may branch on the stride of an axis of size 1, so that one is kept too.
  if (view.stride == TensorView::dense(nullptr, view.dtype, view.size).stride && offset == 0)
    return text + fmt::format("{} = {}\n", name, values);
  return text + fmt::format("{} = place({}, ({}), {})\n", name, values, fmt::join(view.stride, ", "), offset);
}

/// Binds `s`. In a ragged problem, `i` is the sequence.
std::string scores_source(const Problem& p) {
  const char* entry = p.ragged() ? "[i]" : "";
  std::string text;
  if (p.dtype == DType::e4m3) {
    text += fmt::format(
        "    q, k, v = q * q_descale{0}.repeat_interleave({1}, -3), k * k_descale{0}, v * v_descale{0}\n",
        entry, p.group_size());
  }
  if (p.kv_heads != p.heads)
    text += fmt::format("    k, v = (x.repeat_interleave({}, 1) for x in (k, v))\n", p.group_size());
  text += fmt::format("    s = q @ k.mT * {}\n", p.softmax_scale());
  if (p.softcap > 0) text += fmt::format("    s = {0} * torch.tanh(s / {0})\n", p.softcap);
  if (p.bias) {
    text += fmt::format(fmt::runtime(p.bias == DType::boolean ? "    s = s.masked_fill(~bias{}, -torch.inf)\n"
                                                              : "    s = s + bias{}\n"),
                        p.ragged() ? "[i, :, : q.shape[2], : k.shape[2]]" : "");
  }
  if (p.causal || p.windowed() || p.alibi) {
    text += "    row, key = (torch.arange(x.shape[2], device=device) for x in (q, k))\n";
    text += fmt::format("    ahead = key - row[:, None]{}\n",
                        p.align == Align::bottom_right ? " - (len(key) - len(row))" : "");
  }
  if (p.alibi) text += fmt::format("    s = s - alibi_slopes{} * ahead.abs()\n", entry);
  if (p.causal || p.window_right >= 0)
    text += fmt::format("    s = s.masked_fill(ahead > {}, -torch.inf)\n", p.causal ? 0 : p.window_right);
  if (p.window_left >= 0)
    text += fmt::format("    s = s.masked_fill(ahead < -{}, -torch.inf)\n", p.window_left);
  return text;
}

std::string cut_by(const std::vector<int32_t>& offsets, Role role) {
  if (offsets.empty()) return "x[i : i + 1]";
  return fmt::format("x[:, :, {0}[..., i] : {0}[..., i + 1]]", name_of(role));
}

}  // namespace

std::string quoted(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string place_source() {
  return R"(def place(values, stride, offset):
    """The same values, at these strides within a storage that is otherwise NaN."""
    span = offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(values.shape, stride))
    storage = values.new_empty(span)
    if values.is_floating_point() and (values.is_cuda or span < 2**28):
        storage.fill_(torch.nan)
    view = storage.as_strided(values.shape, stride, offset)
    once = tuple(slice(1 if s == 0 else None) for s in stride)
    view[once] = values[once]
    return view
)";
}

std::string inputs_source(const Trial& trial, const std::string& case_file) {
  const Problem& p = trial.problem();
  std::string text;
  for (const Role role : kIndexInputs) {
    if (!p.uses(role)) continue;
    text += fmt::format("{} = torch.tensor([{}], dtype=torch.int32, device=device).view({})\n", name_of(role),
                        fmt::join(p.indices(role), ", "), fmt::join(p.shape_of(role), ", "));
  }
  for (const Role role : kValueInputs) text += p.uses(role) ? input_source(trial, role, case_file) : "";
  return text + (p.backward ? "q, k, v = (x.requires_grad_() for x in (q, k, v))\n" : "");
}

std::string further_arguments(const Problem& problem) {
  std::string text;
  const auto add = [&](const auto& roles) {
    for (const Role role : roles)
      text += role > Role::dout && problem.uses(role) ? fmt::format(", {0}={0}", name_of(role)) : "";
  };
  add(kValueInputs);
  add(kIndexInputs);
  return text;
}

std::string reference_source(const Problem& p) {
  std::string text = p.ragged() ? "def sequence(q, k, v, i):\n" : "def reference(q, k, v):\n";
  text += "    \"\"\"Plain attention. In fp32 it rounds what a fused kernel has to round.\"\"\"\n";
  text +=
      fmt::format("    narrow = q.dtype if q.dtype == torch.float64 else torch.{}\n", torch_name(p.dtype));
  text += scores_source(p);
  if (p.backward) text += "    s.register_hook(lambda ds: ds.to(narrow).to(ds.dtype))\n";
  if (p.sinks) {
    text += "    p = torch.cat([s, sinks.expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1]\n";
  } else if (p.bias || p.causal || p.windowed()) {
    text += "    blind = s.isneginf().all(-1, keepdim=True)\n";
    text += "    p = s.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)\n";
  } else {
    text += "    p = s.softmax(-1)\n";
  }
  if (p.dropout > 0) text += fmt::format("    p = p * keep / (1 - {})\n", p.dropout);
  text += "    return p.to(narrow).to(v.dtype) @ v\n";
  if (!p.ragged()) return text;
  return text + fmt::format(R"(

def reference(q, k, v):
    out = q.new_zeros(*q.shape[:3], v.shape[3])
    for i in range({}):
        rows_of(out, i).copy_(sequence(rows_of(q, i), keys_of(k, i), keys_of(v, i), i))
    return out
)",
                            p.batch);
}

std::string sequences_source(const Problem& p) {
  std::string keys = cut_by(p.cu_seqlens_k, Role::cu_seqlens_k);
  if (p.paged()) {
    keys = fmt::format(
        "x[block_table[i, 0, 0, : (seqused_k[..., i] + {}) // {}]].transpose(0, 1).flatten(1, 2)[None]",
        p.page_size - 1, p.page_size);
  }
  if (!p.seqused_k.empty()) keys += "[:, :, : seqused_k[..., i]]";
  return fmt::format(R"(def rows_of(x, i):
    return {}


def keys_of(x, i):
    return {}


def unused(x, cut):
    rows = torch.arange(x.shape[:3].numel(), device=device).view(*x.shape[:3], 1)
    return ~torch.isin(rows, torch.cat([cut(rows, i).flatten() for i in range({})]))
)",
                     cut_by(p.cu_seqlens_q, Role::cu_seqlens_q), keys, p.batch);
}

}  // namespace attn::script
