#include "explore/plan.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "attention/coding.hpp"
#include "explore/generate.hpp"
#include "explore/questions.hpp"

namespace attn {
namespace {

using Change = std::function<void(Problem&)>;

/// The problems that the probes start from.
class Bases {
 public:
  explicit Bases(const Space& space) : space_(space), abilities_(space.abilities) {}

  /// The usual problem, an unlike one, one for each way to pack sequences, and a few that take other paths.
  std::vector<Problem> for_probes() {
    add([](Problem&) {});
    add([&](Problem& p) {
      make_simple(p);
      set_lengths(p, 65, 193);
      p.batch = 3;
      p.heads = p.kv_heads = 2;
      p.dtype = space_.dtypes[std::min<size_t>(1, space_.dtypes.size() - 1)];
      // Tiles are powers of two, so a size with few factors of two ends in a partial one, best after a full
      // one.
      const auto oddness = [](int64_t size) {
        return std::pair(std::max<int64_t>(size & -size, 4), std::abs(size - 40));
      };
      if (!space_.head_dims.empty()) p.head_dim = p.v_dim = std::ranges::min(space_.head_dims, {}, oddness);
    });
    add_packings(2);
    // Kernels have other code for decoding, and for wide heads.
    add([&](Problem& p) { make_simple(p), set_lengths(p, 1, 257), p.heads = p.kv_heads = 2; });
    add([&](Problem& p) {
      thin(p), set_lengths(p, 65, 65);
      p.dtype = space_.dtypes[std::min<size_t>(1, space_.dtypes.size() - 1)];
      const auto distance = [](int64_t size) { return std::abs(size - 192); };
      if (!space_.head_dims.empty()) p.head_dim = p.v_dim = std::ranges::min(space_.head_dims, {}, distance);
    });
    add_forms(1);
    return std::exchange(problems_, {});
  }

  /// Each dtype and option once, and then sizes.
  std::vector<Problem> for_reference() {
    add([](Problem&) {});
    for (const DType dtype : space_.dtypes) add([&](Problem& p) { p.dtype = dtype; });
    add([&](Problem& p) { make_simple(p), set_lengths(p, 65, 193); });
    add_options();
    add_packings(0);
    add_forms(space_.codings.size());
    for (const auto& pair : space_.dim_pairs)
      add([&](Problem& p) { thin(p), p.head_dim = pair[0], p.v_dim = pair[1]; });
    for (const int64_t size : space_.head_dims)
      add([&](Problem& p) { thin(p), p.head_dim = p.v_dim = size; });
    add([&](Problem& p) { set_lengths(p, 1, 257); });
    add([&](Problem& p) { set_lengths(p, 130, 66); });
    if (space_.compiles) return std::exchange(problems_, {});

    constexpr std::array<int64_t, 2> kLengths[] = {{1, 1},     {2, 2},     {17, 17},   {64, 64},  {129, 129},
                                                   {192, 192}, {256, 256}, {300, 300}, {1, 64},   {4, 1025},
                                                   {33, 2},    {257, 128}, {128, 513}, {513, 513}};
    for (const auto& lengths : kLengths) {
      add([&](Problem& p) { thin(p), set_lengths(p, lengths[0], lengths[1]); });
      add([&](Problem& p) {
        thin(p), make_simple(p), set_lengths(p, lengths[0], lengths[1]), p.dtype = next_dtype();
      });
    }
    for (const int64_t group : {3, 7}) {
      if (abilities_.has(ATTN_GROUPED_HEADS))
        add([&](Problem& p) { p.batch = 1, p.heads = group * p.kv_heads; });
    }
    for (const Align align : {Align::top_left, Align::bottom_right}) {
      if (abilities_.has(ATTN_TOP_LEFT) && abilities_.has(ATTN_BOTTOM_RIGHT))
        add([&](Problem& p) { p.align = align, set_lengths(p, 65, 130); });
    }
    return std::exchange(problems_, {});
  }

 private:
  void add(const Change& change, std::optional<Packing> packing = {}) {
    Problem problem = space_.usual;
    change(problem);
    Random random(0);
    complete(problem, packing.value_or(packing_of(space_.usual)), space_, random);
    // Dropout is judged by its mask, which must be read out.
    if (problem.dropout > 0 && !problem.can_show_weights() && space_.pins.settings_of(kDropout).empty())
      return;
    if (std::ranges::count(problems_, problem) == 0) problems_.push_back(problem);
  }

  void add_options() {
    // Many kernels take each option alone, but not a mask beside `causal`.
    for (const Option* option : kOptions) {
      if (!abilities_.has(option->feature) || option == &kCausal || !option->goes_with(space_.usual))
        continue;
      const bool needs_causal = (space_.only_with_causal & option->feature) != 0;
      add([&](Problem& p) { make_simple(p), p.causal |= needs_causal, option->usual(p); });
      if (!space_.compiles) add([&](Problem& p) { option->usual(p), set_lengths(p, 65, 130); });
    }
  }

  void add_packings(int64_t spare_rows) {
    if (!space_.pins.shapes.empty()) return;
    const auto three = [](Problem& p) { p.batch = 3; };
    const auto decoding = [](Problem& p) { p.batch = 3, p.q_len = 1; };
    const bool needs_varlen = abilities_.requires_that(ATTN_NEEDS_VARLEN);
    if (abilities_.has(ATTN_VARLEN) && !abilities_.requires_that(ATTN_NEEDS_PAGED)) {
      add(three, Packing{.queries = true, .keys = true, .spare_rows = spare_rows});
      add([&](Problem& p) { three(p), make_simple(p), set_lengths(p, 130, 66); },
          Packing{.queries = true, .keys = true});
    }
    const auto add_cache = [&](const Change& change, Packing packing) {
      add(change, packing);
      if (!abilities_.has(ATTN_APPEND)) return;
      // The rows that pad a batch have no slot, and must be written to none.
      packing.spare_rows = packing.queries ? spare_rows : 0;
      add(
          [&](Problem& p) {
            change(p), kAppend.usual(p), p.q_len = std::min(p.q_len, length_from(19, abilities_));
          },
          packing);
    };
    for (const int64_t size : space_.page_sizes) {
      add_cache(needs_varlen ? Change(three) : decoding, {.queries = needs_varlen, .page_size = size});
    }
    if (space_.packs_queries_for_pages)
      add_cache(three, {.queries = true, .page_size = space_.page_sizes[0]});
    if (abilities_.has(ATTN_SEQUSED))
      add_cache(three, {.queries = needs_varlen, .keys = needs_varlen, .used_keys = true});
  }

  /// Each form that a plug-in declares, and so many formats of codes. Those on a cache get pages if it has
  /// them.
  void add_forms(size_t formats) {
    std::optional<Packing> cache;
    if (!space_.page_sizes.empty() && space_.pins.shapes.empty())
      cache = {.queries = abilities_.requires_that(ATTN_NEEDS_VARLEN), .page_size = space_.page_sizes[0]};
    for (const std::string& format :
         std::span(space_.codings).first(std::min(formats, space_.codings.size())))
      add([&](Problem& p) { set_lengths(p, 3, 97), use_coding(p, format); }, cache);
    for (const Option* option : kOptions) {
      if (option->make_room == nullptr || !abilities_.has(option->feature)) continue;
      add([&](Problem& p) { p.batch = 3, option->usual(p); }, option == &kSlotLists ? cache : std::nullopt);
    }
  }

  void make_simple(Problem& p) const { p.causal = space_.always_causal, p.kv_heads = p.heads; }
  static void thin(Problem& p) {
    p.kv_heads = p.group_size() > 1 ? 1 : 2;
    p.batch = 1, p.heads = 2;
  }
  DType next_dtype() { return space_.dtypes[++turn_ % space_.dtypes.size()]; }

  void set_lengths(Problem& p, int64_t queries, int64_t keys) const {
    const auto fit = [&](int64_t length) {
      return round_up(length_from(length, abilities_), queries > 1 ? space_.backward_multiple : 1);
    };
    p.kv_len = fit(keys);
    p.q_len = queries == 1 && space_.decodes ? 1 : fit(queries);
    if (abilities_.requires_that(ATTN_NEEDS_SAME_LENGTH)) p.q_len = p.kv_len;
    if (space_.longest_q > 0) p.q_len = std::min(queries, space_.longest_q);
  }

  const Space& space_;
  const Abilities& abilities_;
  std::vector<Problem> problems_;
  size_t turn_ = 0;
};

/// A dropout probe turns dropout on by itself.
bool suits(const Probe& probe, const Problem& problem, const Space& space) {
  const uint64_t present = features_of(problem);
  const uint64_t unavoidable = features_of(space.usual);
  const uint64_t possible = present | (space.abilities.features & ATTN_DROPOUT);
  return (probe.wants & ~possible) == 0 && (probe.avoids & present & ~unavoidable) == 0;
}

/// As a compiler sees it.
bool is_same_call(const Trial& a, const Trial& b) {
  return a.problem() == b.problem() && a.grad_mode == b.grad_mode && a.frozen == b.frozen &&
         std::ranges::all_of(kStrided, [&](Role role) {
           return !a.problem().uses(role) || site_of(a, role).stride == site_of(b, role).stride;
         });
}

/// Every trial of the first base that has any, and the most telling ones of each later base.
std::vector<PlannedCase> cases_of(const Probe& probe, const std::vector<Problem>& bases, const Space& space,
                                  const ProbeChoice& choice, uint64_t seed) {
  const bool takes_every_base = probe.name == kReferenceProbe;
  std::vector<PlannedCase> cases;
  int64_t turn = 0;
  for (const Problem& problem : bases) {
    if (!suits(probe, problem, space)) continue;
    if (turn > 0 && !takes_every_base && (space.compiles || probe.is_costly)) break;
    Random random(turn);
    const Trial base = trial_for(problem, probe, space, mix(seed, turn));
    std::vector<Trial> trials = probe.derive(base, scope_for(space, probe, choice, turn), random);
    std::erase_if(trials, [&](const Trial& trial) { return !space.admits(trial); });
    if (trials.empty()) continue;
    const size_t essential = probe.essential > 0 ? probe.essential : probe.trials;
    const size_t most = turn > 1 ? probe.trials : (turn == 1 || space.compiles ? essential : Probe::kAll);
    for (size_t i = 0; i < std::min(trials.size(), most); ++i) {
      // One worker runs a case, so its compilations would wait for each other.
      const bool compiles = space.compiles && i > 0 && !is_same_call(cases.back().back(), trials[i]);
      if (i % probe.trials == 0 || compiles) cases.emplace_back();
      cases.back().push_back(std::move(trials[i]));
    }
    ++turn;
  }
  return cases;
}

}  // namespace

bool ProbeChoice::is_requested(std::string_view name) const { return std::ranges::count(only, name) > 0; }

bool ProbeChoice::includes(std::string_view name, bool by_default) const {
  return (only.empty() ? by_default : is_requested(name)) && std::ranges::count(skipped, name) == 0;
}

void ProbeChoice::require(Coverage& coverage) const {
  for (const std::string& name : only) {
    if (includes(name)) require_probe(name, coverage);
  }
}

Scope scope_for(const Space& space, const Probe& probe, const ProbeChoice& choice, int64_t turn) {
  constexpr std::array<int64_t, 3> kUsual{16, 32, 64};
  const auto least = std::ranges::find_first_of(kUsual, space.head_dims);
  return {.abilities = space.abilities,
          .least_head_dim = least != kUsual.end() && !space.compiles ? *least : space.plain.head_dim,
          .longest_q = space.longest_q,
          .keeps_heads = !space.pins.heads.empty(),
          .gpu = space.gpu,
          .free_memory = space.free_memory,
          .requested = choice.is_requested(probe.name),
          .keeps_shape = space.compiles,
          .turn = turn};
}

std::vector<PlannedCase> make_plan(const Space& space, const ProbeChoice& choice, uint64_t seed) {
  const std::vector<Problem> ordinary = Bases(space).for_reference();
  const std::vector<Problem> bases = Bases(space).for_probes();
  // Each probe's cases are spread evenly, so that a plan that is cut short has had some of all.
  std::vector<std::pair<double, PlannedCase>> timed;
  for (const Probe& probe : all_probes()) {
    if (!choice.includes(probe.name)) continue;
    const uint64_t own_seed = mix(seed, &probe - all_probes().data());
    auto cases = cases_of(probe, probe.name == kReferenceProbe ? ordinary : bases, space, choice, own_seed);
    for (size_t i = 0; i < cases.size(); ++i)
      timed.emplace_back(static_cast<double>(i) / static_cast<double>(cases.size()), std::move(cases[i]));
  }
  std::ranges::stable_sort(timed, {}, &std::pair<double, PlannedCase>::first);
  std::vector<PlannedCase> plan;
  plan.reserve(timed.size());
  for (auto& [time, planned] : timed) plan.push_back(std::move(planned));
  return plan;
}

std::vector<Trial> pinned_trials(const Space& space, uint64_t seed) {
  std::vector<Trial> trials;
  Space narrowed = space;
  for (const Pins& pins : space.pins.one_value_each()) {
    narrowed.pins = pins;
    Problem problem = space.plain;
    problem.backward = space.abilities.backward;
    Random random(0);
    complete(problem, packing_of(space.plain), narrowed, random);
    trials.push_back(trial_for(problem, probe_named(kReferenceProbe), space, seed));
  }
  return trials;
}

}  // namespace attn
