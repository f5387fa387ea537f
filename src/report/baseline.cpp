#include "report/baseline.hpp"

#include <algorithm>
#include <set>

#include "core/thresholds.hpp"
#include "report/legacy.hpp"

namespace attn {
namespace {

/// A mask is read out of small cases alone, so one fault can have either code.
bool is_wrong_values(const Finding& finding) {
  return finding.code == Code::mismatch || finding.code == Code::wrong_mask;
}

bool same_kind(const Finding& a, const Finding& b) {
  const bool same_code = a.code == b.code || (is_wrong_values(a) && is_wrong_values(b));
  // One cause can show in either pass.
  return same_code && ((a.fit && a.fit == b.fit) || !a.pass || !b.pass || a.pass == b.pass);
}

bool same_trigger(const Finding& stored, const Finding& found) {
  if (!stored.trigger) return has_legacy_trigger(stored, found);
  if (stored.trigger != found.trigger) return false;
  if (!is_wrong_values(stored)) return stored.id() == found.id();
  // A cause may be named in one run and not in another.
  return stored.fit && found.fit ? stored.fit == found.fit
                                 : stored.fit || found.fit || stored.key == found.key;
}

bool has_grown(const Finding& stored, const Finding& found) {
  if (found.is_error() && !stored.is_error()) return true;
  if (!stored.size) return has_outgrown_legacy(stored, found);
  if (!found.size) return false;
  const auto grew = [](double before, double now) { return now > threshold::kGrown * before; };
  const Size& before = *stored.size;
  const Size& now = *found.size;
  return (grew(before.error, now.error) && grew(before.relative, now.relative)) ||
         (grew(before.share, now.share) &&
          grew(static_cast<double>(before.elements), static_cast<double>(now.elements)));
}

bool is_same_fault(const Finding& stored, const Finding& found) {
  return same_kind(stored, found) && same_trigger(stored, found);
}

/// A run that was cut short, or that left out the entry's probe, says nothing of it.
bool was_looked_for(const Finding& entry, const Report& report) {
  if (!report.inconclusive.empty() || report.unproven.contains(entry.id())) return false;
  const Coverage& coverage = report.coverage;
  const auto probe = coverage.probes.find(entry.probe);
  const bool probed = entry.probe.empty() || (probe != coverage.probes.end() && probe->second.judged > 0);
  const bool replayed = report.command == "audit" && !entry.trial.empty();
  return report.shard || replayed || (probed && coverage.unanswered().empty());
}

}  // namespace

bool Baseline::accepts(const Finding& finding) const {
  return std::ranges::any_of(entries_, [&](const Finding& stored) {
    return is_same_fault(stored, finding) && !has_grown(stored, finding);
  });
}

void Baseline::apply_to(Report& report) const {
  for (Finding& finding : report.findings) {
    finding.accepted = accepts(finding);
    const auto is_same = [&](const Finding& stored) { return is_same_fault(stored, finding); };
    if (!finding.accepted && std::ranges::any_of(entries_, is_same))
      finding.notes.push_back({"worse", "the baseline holds this fault, but far smaller or narrower"});
  }
  std::set<std::string> fixed;
  for (const Finding& entry : entries_) {
    // A new fault of its kind may hide it.
    const auto may_be_it = [&](const Finding& found) {
      return is_same_fault(entry, found) || (!found.accepted && same_kind(entry, found));
    };
    if (was_looked_for(entry, report) && std::ranges::none_of(report.findings, may_be_it))
      fixed.insert(entry.id());
  }
  report.fixed.assign(fixed.begin(), fixed.end());
}

}  // namespace attn
