#include "commands/audit.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "commands/conventions.hpp"
#include "commands/generate.hpp"
#include "core/stopwatch.hpp"
#include "core/text.hpp"

namespace attn {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr int64_t kMostHangs = 3;

/// One round of cases. Each probe comes once at the start, and then as often as its share, evenly spread.
std::vector<const Probe*> make_schedule(const Space& space, const ProbeChoice& choice) {
  std::vector<std::pair<double, const Probe*>> slots;
  for (const Probe& probe : all_probes()) {
    if (!choice.includes(probe.name, true) ||
        (probe.wants & ~(space.abilities.features | space.abilities.built_in | features_of(space.plain))) !=
            0)
      continue;
    for (int i = 0; i < probe.share; ++i) slots.emplace_back(static_cast<double>(i) / probe.share, &probe);
  }
  std::ranges::stable_sort(slots, {}, &std::pair<double, const Probe*>::first);
  std::vector<const Probe*> schedule;
  schedule.reserve(slots.size());
  for (const auto& slot : slots) schedule.push_back(slot.second);
  return schedule;
}

/// The smallest of the usual ones.
int64_t least_head_dim(const Space& space) {
  for (const int64_t size : {16, 32, 64}) {
    if (std::ranges::count(space.head_dims, size) > 0) return size;
  }
  return space.plain.head_dim;
}

/// Flags that say how the kernel is meant to be called. With a wrong one, every case would fail.
bool corrects_the_command(const std::string& flags) {
  return std::ranges::any_of(std::array{"--layout", "--causal", "--no-causal", "--lse-base"},
                             [&](const char* flag) { return flags.starts_with(flag); });
}

class Audit {
 public:
  Audit(Session& session, const AuditOptions& options)
      : session_(session), options_(options), investigator_(session, true, options.pins.head_dims) {}

  void run() {
    investigator_.conduct([&] { search(); }, [&] { return seconds_to_shrink(); });
    Report& report = session_.report;
    for (Finding& finding : report.findings) {
      if (!correction_.empty())
        finding.notes.push_back({"try", shell_line(options_.command) + " " + correction_});
    }
    if (options_.shard.count > 1 && !options_.for_sanitizer && cases_run_ == 0 && reached_cases_) return;
    require_judged(report);
  }

 private:
  bool leads() const { return options_.shard.index == 0; }
  /// Compiling is free, up to twice the budget.
  double spent() const {
    return watch_.seconds() - std::min(session_.supervisor.compile_seconds(), 2 * options_.budget);
  }
  double reserved() const {
    return std::min(0.25 * options_.budget, 3.0 * static_cast<double>(investigator_.to_shrink()));
  }
  double seconds_to_shrink() const {
    return options_.cases ? 30 : std::max(reserved() / static_cast<double>(investigator_.to_shrink()), 2.0);
  }

  void search() {
    std::optional<Problem> plain = find_plain_problem(session_, options_.pins);
    if (!plain) return;
    follow_conventions(session_, options_.pins.flags(), *plain);
    if (!options_.for_sanitizer && !passes_plain_case(*plain)) return;
    if (options_.for_sanitizer) cut_to_one_head(*plain);
    const Space space = survey(session_, options_.pins, *plain, options_.cases ? kNever : options_.budget / 6,
                               [&](const Trial& trial, const Observation& observation) {
                                 if (leads() && !options_.for_sanitizer)
                                   investigator_.consider(trial, observation);
                               });
    if (options_.pins.backward == true && !space.abilities.backward)
      session_.report.doubt("--backward was asked for, and the kernel gives no gradients");
    const std::vector<const Probe*> schedule = make_schedule(space, options_.probes);
    reached_cases_ = !schedule.empty();
    for (int64_t number = options_.shard.index; reached_cases_ && goes_on(number);
         number += options_.shard.count) {
      const auto position = schedule.begin() + number % std::ssize(schedule);
      const Probe& probe = options_.for_sanitizer ? probe_named("reference") : **position;
      const int64_t turn =
          number / std::ssize(schedule) * probe.share + std::count(schedule.begin(), position, &probe);
      run_case(space, probe, number, turn);
      ++cases_run_;
      ++session_.report.coverage.counts["cases"];
      session_.progress(options_.cases
                            ? static_cast<double>(number + 1) / static_cast<double>(*options_.cases)
                            : spent() / options_.budget,
                        counted(cases_run_, "case"));
    }
  }

  /// The survey makes more calls than the cases do, and a sanitizer's time grows with their size.
  void cut_to_one_head(Problem& plain) {
    Trial trial{.subject = {plain},
                .natural_order = session_.supervisor.abilities().natural_order(),
                .judged = false};
    Problem& small = trial.problem();
    small.batch = small.heads = small.kv_heads = 1;
    if (!plain.ragged() && options_.pins.allow(small) &&
        session_.supervisor.run(trial).outcome == Outcome::called)
      plain = small;
  }

  /// Returns whether the audit should go on.
  bool passes_plain_case(const Problem& plain) {
    const Trial trial{.subject = {plain, {.seed = options_.seed}},
                      .natural_order = session_.supervisor.abilities().natural_order(),
                      .mask_reading = MaskReading::on_mismatch};
    const Observation observation = leads() ? investigator_.run(trial) : session_.supervisor.run(trial);
    if (observation.passed() && leads() && session_.filing.on_pass) investigator_.dump(trial);
    if (observation.failed() && corrects_the_command(observation.flags)) correction_ = observation.flags;
    const bool stops =
        !correction_.empty() || (observation.failed() && observation.finding.value().code == Code::hang);
    if (stops)
      session_.report.assume(
          "the audit stops at its first, plain case, since every other would fail in the same way");
    if (stops && !leads()) investigator_.consider(trial, observation);
    return !stops;
  }

  bool goes_on(int64_t number) {
    if (stops_at_error()) return false;
    if (investigator_.hangs() >= kMostHangs && !options_.cases) {
      session_.report.assume(fmt::format("the audit stops after {} hangs", kMostHangs));
      return false;
    }
    return options_.cases ? number < *options_.cases
                          : cases_run_ == 0 || spent() + reserved() < options_.budget;
  }

  double most_work(const Space& space, int64_t number) const {
    const double usual = space.gpu ? 4e9 : 4e7;
    if (options_.for_sanitizer) return 2e7;
    return number < 32 ? usual / 4 : usual * (number % 16 == 15 ? 8 : 1);
  }

  void run_case(const Space& space, const Probe& probe, int64_t number, int64_t turn) {
    constexpr int kMostDraws = 4;
    Random random(mix(options_.seed, number));
    const auto draw = [&](const Probe& wanted) {
      return draw_case(space, wanted, most_work(space, number), random);
    };
    Trial base = draw(probe);
    if (options_.for_sanitizer) return call_unjudged(base);
    const double compiled = session_.supervisor.compile_seconds();
    Reach reach = run_probe(space, probe, base, number, turn, random);
    // A kernel may refuse a combination of options, each of which it takes alone.
    for (int draws = 1; reach == Reach::case_refused && draws < kMostDraws; ++draws) {
      base = draw(probe);
      reach = run_probe(space, probe, base, number, turn, random);
    }
    if (reach == Reach::no_trial && options_.probes.includes("reference", true)) {
      run_probe(space, probe_named("reference"), draw(probe_named("reference")), number, turn, random);
    }
    // A shape that took long to compile gets more trials, of the kinds that need no other.
    if (options_.cases || session_.supervisor.compile_seconds() - compiled < 0.1) return;
    for (const char* name : {"values", "bounds", "poison"}) {
      if (probe.name != std::string_view(name) && options_.probes.includes(name, true))
        run_probe(space, probe_named(name), base, number, turn, random, true);
    }
  }

  enum class Reach { no_trial, case_refused, tried };
  Reach run_probe(const Space& space, const Probe& probe, Trial base, int64_t number, int64_t turn,
                  Random& random, bool keeps_shape = false) {
    base.probe = probe.name;
    const Scope scope{.abilities = space.abilities,
                      .least_head_dim = least_head_dim(space),
                      .gpu = space.gpu,
                      .free_memory = session_.supervisor.loaded().free_memory,
                      .requested = options_.probes.is_requested(probe.name),
                      .keeps_shape = keeps_shape,
                      .turn = turn};
    size_t taken = 0;
    size_t refused = 0;
    for (const Trial& trial : probe.derive(base, scope, random)) {
      if (!space.pins.allow(trial.problem()) || broken_limit(session_.supervisor.abilities(), trial))
        continue;
      if (!options_.cases &&
          (investigator_.is_doomed(trial) || (taken + refused > 0 && spent() + reserved() > options_.budget)))
        continue;
      // A refusal costs little, and leaves room for another trial.
      ++(investigator_.run(trial, number).outcome == Outcome::refused ? refused : taken);
      if (taken == 0 && refused == 1 && (trial == base || is_refused(base))) return Reach::case_refused;
      if (taken >= probe.trials || refused >= 2 * probe.trials || stops_at_error()) break;
    }
    return taken + refused > 0 ? Reach::tried : Reach::no_trial;
  }

  bool is_refused(Trial trial) {
    trial.judged = false;
    return session_.supervisor.run(trial).outcome == Outcome::refused;
  }
  bool stops_at_error() const { return options_.fail_fast && investigator_.has_failed(); }

  void call_unjudged(Trial trial) {
    trial.judged = false;
    const Observation observation = session_.supervisor.run(trial);
    Coverage& coverage = session_.report.coverage;
    ++(observation.outcome == Outcome::called ? coverage.forward.judged : coverage.forward.refused);
    if (observation.passed() && trial.problem().backward)
      ++(observation.backward_refused ? coverage.backward.refused : coverage.backward.judged);
    if (observation.finding) session_.report.add(*observation.finding);
  }

  Session& session_;
  const AuditOptions& options_;
  Investigator investigator_;
  Stopwatch watch_;
  int64_t cases_run_ = 0;
  bool reached_cases_ = false;
  std::string correction_;
};

}  // namespace

bool ProbeChoice::is_requested(std::string_view name) const { return std::ranges::count(only, name) > 0; }

bool ProbeChoice::includes(std::string_view name, bool by_default) const {
  return (only.empty() ? by_default : is_requested(name)) && std::ranges::count(skipped, name) == 0;
}

void ProbeChoice::require_reached(Report& report) const {
  for (const std::string& name : only) {
    if (includes(name, true) && report.coverage.probes[name].judged == 0) {
      report.doubt(fmt::format("the {} probe was asked for, and judged no case", name));
    }
  }
}

void audit(Session& session, const AuditOptions& options) { Audit(session, options).run(); }

}  // namespace attn
