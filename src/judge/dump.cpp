#include <fmt/format.h>

#include <algorithm>

#include "core/text.hpp"
#include "io/case_file/writer.hpp"
#include "judge/instrument.hpp"

namespace attn {
namespace {

/// Saved inputs have no recipe, so a file that cannot hold them all keeps the first batch entries and heads.
Trial cut_to_fit(Trial trial, int64_t most_bytes) {
  Problem& p = trial.problem();
  while (bytes_of(trial) > most_bytes && p.batch > 1 && !p.ragged()) p.batch /= 2;
  while (bytes_of(trial) > most_bytes && p.kv_heads > 1 && !p.kv_head_modulo) {
    p.heads = p.kv_heads / 2 * p.group_size();
    p.kv_heads /= 2;
  }
  return trial;
}

}  // namespace

Dump Instrument::dump(const Trial& trial, const DumpRequest& request) {
  const Trial kept = trial.subject.source ? cut_to_fit(trial, request.most_bytes) : trial;
  const Problem& problem = kept.problem();
  CaseContents contents{.problem = problem,
                        .trial = to_json_text(kept),
                        .kernel = request.kernel,
                        .environment = request.environment};
  Dump dump;
  const bool recipe_only = !trial.subject.source && bytes_of(trial) > request.most_bytes;
  if (recipe_only || kept != trial) {
    dump.remark =
        fmt::format("the tensors take {}, above --max-dump, so the file keeps {}", byte_size(bytes_of(trial)),
                    recipe_only ? "their recipe" : "their first batch entries and heads");
  }
  std::map<std::string, TensorView> extras;
  if (last_ == trial && race_) {
    const auto& [role, index, others, quality] = *race_;
    for (const Role result : kOutputs) {
      if (others[result].view && dump.remark.empty())
        extras[quality + std::string(name_of(result))] = others[result].view;
    }
    if (!dump.remark.empty()) {
      const auto head = [at = index](const TensorView& view) {
        return view.slice(kBatch, at[kBatch], 1).slice(kHead, at[kHead], 1);
      };
      extras[fmt::format("bad_{}", name_of(role))] = head(caller_.tensors()[role]);
      extras[fmt::format("{}{}", quality, name_of(role))] = head(others[role].view);
      dump.remark += fmt::format(", and batch {}, head {} of {} from two runs", index[kBatch], index[kHead],
                                 name_of(role));
    }
  }
  contents.note = request.note + (dump.remark.empty() ? "" : "; " + dump.remark);

  std::vector<Buffer> memory;
  const auto keep = [&](const Tensor& tensor) {
    memory.push_back(tensor.memory);
    return tensor.view;
  };
  // The inputs are made anew, since the kernel may have changed them or lost the device.
  const std::unique_ptr<Device> host = open_device({});
  const Tensors results = last_ == trial ? Part{problem}.cut(last_call(trial).second) : Tensors{};
  for (const Role role : kRoles) {
    if (!problem.uses(role) || is_index(role)) continue;
    const Site site = site_of(kept, role);
    contents.origins[role] = {.stride = site.stride, .offset = site.offset, .storage = site.storage};
    if (recipe_only) continue;
    if (std::ranges::count(kValueInputs, role) != 0) {
      contents.tensors[role] = keep(make_like(*host, view_of(kept, role), problem.dtype_of(role)));
    } else if (results[role]) {
      contents.tensors[role] = keep(device_.to_host(results[role]));
    }
  }
  stage_.inputs().write(*host, kept.subject, contents.tensors);
  for (const auto& [name, view] : extras) contents.extras[name] = keep(device_.to_host(view));
  const std::filesystem::path path = write_new_case(request.folder, request.stem, contents);
  dump.case_file = path;

  if (request.script) {
    dump.script = standalone_script(
        kept, {.goal = *request.script,
               .headline = request.note,
               .case_file = std::filesystem::absolute(path),
               .on_gpu = device_.id().is_cuda(),
               .source_of = [&](const Trial& call) { return caller_.python_source(call); }});
  }
  return dump;
}

}  // namespace attn
