#include "judge/cache.hpp"

#include <fmt/format.h>

#include "attention/slots.hpp"
#include "core/text.hpp"

namespace attn {
namespace {

enum class Damage { none, new_rows, old_rows };

/// Gives the finding its key, and a note for each kind of row that is wrong.
Damage compare(Device& device, const Problem& problem, const TensorView& after, const TensorView& right,
               Finding& finding) {
  const std::vector<uint8_t> rows = device.difference(after, right).hits.rows;
  const std::vector<NewRun> runs = new_runs(problem);
  std::vector<Dims> fresh;
  std::vector<Dims> others;
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    const Dims at = unflatten(row * right.size[kColumn], right.size);
    if (rows[row] != 0) (is_appended(runs, at) ? fresh : others).push_back(at);
  }
  if (fresh.empty() && others.empty()) return Damage::none;
  const auto note = [&](const char* label, const std::vector<Dims>& places) {
    if (places.empty()) return;
    const Dims& at = places[0];
    finding.notes.push_back(
        {label, fmt::format("{}, first in {} {}, head {}, row {}", counted(std::ssize(places), "row"),
                            problem.paged() ? "page" : "batch", at[kBatch], at[kHead], at[kRow])});
  };
  note("new rows", fresh);
  note("old rows", others);
  finding.key = others.empty() ? "new rows" : "old rows";
  return others.empty() ? Damage::new_rows : Damage::old_rows;
}

}  // namespace

void explain_cache(Device& device, Stage& stage, const Trial& trial, Role role, Finding& finding) {
  const TensorView& cache = stage.tensors()[role];
  const Tensor after = device.make_tensor(cache.dtype, cache.size);
  device.copy(after.view, cache);
  stage.write_inputs(trial);
  const Damage damage = compare(device, trial.problem(), after.view, cache, finding);
  if (damage == Damage::old_rows)
    finding.message = fmt::format("appending to {} changes other slots of the cache", finding.tensor);
  if (damage != Damage::new_rows) return;
  finding.message = fmt::format("the new rows of {} are missing or wrong in the cache", finding.tensor);
  finding.notes.push_back(
      {"note", "if it is not meant to write to the cache, pass --requires read-only-cache"});
}

std::optional<Finding> judge_saved_cache(Device& device, const SavedCase& saved, Role role) {
  Finding finding{.code = Code::input_modified, .tensor = std::string(name_of(role))};
  const Damage damage =
      compare(device, saved.problem, saved.caches_after[role], saved.tensors[role], finding);
  if (damage == Damage::none) return std::nullopt;
  finding.message = fmt::format("{} after the call {}", finding.tensor,
                                damage == Damage::new_rows ? "has missing or wrong new rows"
                                                           : "has changed in other slots than the new ones");
  return finding;
}

}  // namespace attn
