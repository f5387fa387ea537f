#include "explore/survey.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "attention/coding.hpp"
#include "attention/index_check.hpp"
#include "core/text.hpp"
#include "explore/conventions.hpp"
#include "explore/generate.hpp"
#include "explore/questions.hpp"

namespace attn {
namespace {

/// The usual ones first, since a kernel that compiles for each may not get them all.
constexpr std::array<int64_t, 19> kHeadDims{64,  128, 32, 80, 256, 96, 16, 40,  192, 160,
                                            112, 72,  48, 24, 8,   20, 7,  512, 1024};
/// Of K and of the V within it. The first is cheap, and the others are those of models.
constexpr std::array<std::array<int64_t, 2>, 3> kLatentDims{{{96, 64}, {576, 512}, {320, 256}}};
/// A kernel compiles if so many calls of the survey each take so long to. Of a plug-in we know only that a
/// call was slow, and on a loaded machine cuDNN takes up to 2.5 s over a plan.
constexpr int kCompilingCalls = 4;
constexpr double kCompilingSeconds = 1.5;
constexpr double kSlowCallSeconds = 4;

std::vector<int64_t> page_sizes_to_try(const Pins& pins) {
  return pins.page_sizes.empty() ? std::vector<int64_t>{16, 256, 64, 128, 1} : pins.page_sizes;
}

/// Gives the problem the tables that the kernel cannot do without.
Problem packed_as_needed(Problem problem, const Abilities& abilities, int64_t page_size) {
  const Packing packing{
      .queries = abilities.requires_that(ATTN_NEEDS_VARLEN),
      .keys = abilities.requires_that(ATTN_NEEDS_VARLEN) && !abilities.requires_that(ATTN_NEEDS_PAGED),
      .page_size = abilities.requires_that(ATTN_NEEDS_PAGED) ? page_size : 0};
  Random random(0);
  pack(problem, packing, abilities, random);
  return problem;
}

std::vector<Problem> plain_candidates(const Pins& pins, const Abilities& abilities) {
  constexpr std::array<std::array<int64_t, 2>, 5> kLengths{
      {{128, 128}, {1, 256}, {256, 256}, {1024, 1024}, {16, 16}}};
  std::vector<std::array<int64_t, 2>> dims{{64, 64}, {128, 128}, {32, 32},   {256, 256}, {16, 16},
                                           {80, 80}, {96, 96},   {192, 128}, {576, 512}};
  if (abilities.requires_that(ATTN_NEEDS_LATENT)) dims.assign(kLatentDims.begin(), kLatentDims.end());
  // K has a rotary part beside a latent V.
  for (const auto& [option, holder] : pins.settings_of(kLatent)) {
    if (holder.latent > 0) dims = {{holder.latent + 64, holder.latent}, {holder.latent, holder.latent}};
  }
  std::vector<Problem> problems;
  const auto add = [&](const Problem& drawn) {
    for (const int64_t page_size : page_sizes_to_try(pins)) {
      for (uint64_t choice = 0; choice < 4; ++choice) {
        Problem problem = drawn;
        keep_within(abilities, problem);
        pins.apply_to(problem, choice);
        problem.backward = false;
        problem = packed_as_needed(problem, abilities, page_size);
        if (std::ranges::count(problems, problem) == 0) problems.push_back(problem);
      }
    }
  };
  // Along the diagonals, so that the likely ones of each list come early.
  for (size_t sum = 0; sum < kLengths.size() + dims.size(); ++sum) {
    for (size_t i = sum < dims.size() ? 0 : sum - dims.size() + 1; i <= sum && i < kLengths.size(); ++i) {
      const auto [q_len, kv_len] = kLengths.at(i);
      const auto [head_dim, v_dim] = dims.at(sum - i);
      for (const DType dtype : operand_dtypes()) {
        for (const bool causal : {false, true}) add({dtype, 2, 4, 4, q_len, kv_len, head_dim, v_dim, causal});
      }
    }
  }
  return problems;
}

class Surveyor {
 public:
  Surveyor(Space& space, const SurveyCall& call, Coverage& coverage)
      : space_(space), call_(call), coverage_(coverage) {}

  /// Whether the kernel takes the plain problem with this change. A failure is no refusal.
  bool takes(const std::function<void(Problem&)>& change, bool answers = true) {
    Problem problem = space_.plain;
    const int64_t page_size = problem.page_size;
    problem.cu_seqlens_q = problem.cu_seqlens_k = problem.seqused_k = problem.block_table = {};
    problem.page_size = 0;
    change(problem);
    if (!problem.ragged()) problem = packed_as_needed(problem, space_.abilities, page_size);
    const Trial trial{
        .subject = {problem}, .natural_order = space_.abilities.natural_order(), .judged = false};
    if (!space_.admits(trial)) return false;
    const Observation observation = call_(trial);
    slow_calls_ +=
        observation.compile_seconds > (space_.abilities.is_function ? kCompilingSeconds : kSlowCallSeconds)
            ? 1
            : 0;
    space_.compiles = slow_calls_ >= kCompilingCalls;
    const bool taken = observation.outcome == Outcome::called && !observation.backward_refused;
    if (!taken && answers) answer_by_refusal(trial, space_.plain, observation, coverage_);
    return taken;
  }

  /// Whether the kernel takes an option once its tensor has the dtype of the others. If so, it always will.
  bool takes_in_own_dtype(const Option& option) {
    if (!option.tensor || rule_of(*option.tensor).type != TensorRule::Type::parameter ||
        !takes([&](Problem& p) { p.narrow_parameters = true, option.usual(p); }, false))
      return false;
    space_.abilities.limits.same_dtype = space_.plain.narrow_parameters = true;
    return true;
  }

  void survey_sizes() {
    const Problem& plain = space_.plain;
    for (const DType dtype : operand_dtypes()) {
      if (dtype == plain.dtype || takes([&](Problem& p) { p.dtype = dtype; })) space_.dtypes.push_back(dtype);
    }
    if (plain.latent > 0) return survey_latent_sizes();
    const std::vector<int64_t> asked = space_.pins.head_dims;
    for (const int64_t size : asked.empty() ? std::vector(kHeadDims.begin(), kHeadDims.end()) : asked) {
      if (space_.compiles && asked.empty() && space_.head_dims.size() >= 2) break;
      if (takes([&](Problem& p) { p.head_dim = p.v_dim = size; })) space_.head_dims.push_back(size);
    }
    for (const auto& pair : {std::array<int64_t, 2>{192, 128}, {576, 512}, {64, 32}, {32, 64}}) {
      if (space_.compiles && !space_.dim_pairs.empty()) break;
      if (takes([&](Problem& p) { p.head_dim = pair[0], p.v_dim = pair[1]; }))
        space_.dim_pairs.push_back(pair);
    }
    if (space_.head_dims.empty()) space_.dim_pairs.push_back({plain.head_dim, plain.v_dim});
  }

  void survey_latent_sizes() {
    space_.dim_pairs.push_back({space_.plain.head_dim, space_.plain.v_dim});
    for (const auto& pair : kLatentDims) {
      if (pair[0] != space_.plain.head_dim && takes([&](Problem& p) { p.set_head_sizes(pair[0], pair[1]); }))
        space_.dim_pairs.push_back(pair);
    }
  }

  void survey_lengths() {
    Abilities& abilities = space_.abilities;
    const Problem& plain = space_.plain;
    if (!space_.pins.shapes.empty()) return;
    const bool short_queries = plain.q_len == 1;
    for (int64_t length = 1; short_queries && length <= 16 && takes([&](Problem& p) { p.q_len = length; });
         length *= 2) {
      space_.longest_q = length;
    }
    const int64_t declared = std::max<int64_t>(abilities.length_multiple, 1);
    for (int64_t multiple = declared; multiple <= 1024 && space_.pins.kv_lens.empty(); multiple *= 2) {
      // An odd number of them, so that it is a multiple of nothing larger.
      const int64_t length = multiple * (ceil_div(97, multiple) | 1);
      abilities.length_multiple = multiple;
      if (takes([&](Problem& p) { p.kv_len = length, p.q_len = short_queries ? 1 : length; })) break;
    }
    if (short_queries) return;
    const bool longer = takes([&](Problem& p) { (space_.pins.kv_lens.empty() ? p.kv_len : p.q_len) *= 2; });
    space_.decodes = takes([](Problem& p) { p.q_len = 1; });
    if (!longer && !space_.decodes) abilities.needs |= ATTN_NEEDS_SAME_LENGTH;
  }

  void survey_options() {
    Abilities& abilities = space_.abilities;
    const auto keep_if = [&](uint64_t feature, const std::function<void(Problem&)>& change) {
      if (abilities.has(feature) && !takes(change)) abilities.features &= ~feature;
    };
    space_.always_causal = space_.plain.causal && !takes([](Problem& p) { p.causal = false; });
    abilities.backward = abilities.backward && space_.plain.can_have_gradients() &&
                         takes([](Problem& p) { p.backward = true; });
    for (const Option* option : kOptions) {
      if (option->usual == nullptr) continue;
      const bool is_of_backward = option->tensor && pass_of(*option->tensor) == Pass::backward;
      if (!option->goes_with(space_.plain) || (is_of_backward && !abilities.backward))
        abilities.features &= ~option->feature;
      // Some take an option only beside a causal mask.
      const auto with_causal = [&](Problem& p) { p.causal = true, option->usual(p); };
      const bool may_add_causal = option != &kCausal && abilities.has(ATTN_CAUSAL) && !space_.plain.causal;
      if (!abilities.has(option->feature) || takes(option->usual)) continue;
      if (may_add_causal && takes(with_causal, false)) {
        space_.only_with_causal |= option->feature;
      } else if (!takes_in_own_dtype(*option)) {
        abilities.features &= ~option->feature;
      }
    }
    keep_if(ATTN_GROUPED_HEADS, [](Problem& p) { p.heads = p.heads == p.kv_heads ? 2 * p.heads : p.heads; });
    const auto packed = [&](const Packing& packing) {
      return [&abilities, packing](Problem& p) {
        Random random(0);
        if (packing.page_size > 0 && !packing.queries) p.q_len = 1;
        pack(p, packing, abilities, random);
      };
    };
    for (const int64_t size : page_sizes_to_try(space_.pins)) {
      const Packing packing{.queries = abilities.requires_that(ATTN_NEEDS_VARLEN), .page_size = size};
      if (abilities.has(ATTN_PAGED) && takes(packed(packing))) space_.page_sizes.push_back(size);
    }
    if (space_.page_sizes.empty()) abilities.features &= ~uint64_t{ATTN_PAGED};
    space_.packs_queries_for_pages =
        abilities.has(ATTN_PAGED) && takes(packed({.queries = true, .page_size = space_.page_sizes[0]}));
    if (!space_.plain.varlen() && !(space_.packs_queries_for_pages && space_.plain.paged()))
      keep_if(ATTN_VARLEN, packed({.queries = true, .keys = true}));
    const bool packs = abilities.requires_that(ATTN_NEEDS_VARLEN);
    keep_if(ATTN_SEQUSED, packed({.queries = packs, .keys = packs, .used_keys = true}));
  }

  void survey_codings() {
    if (!space_.abilities.has(ATTN_KV_CODES)) return;
    for (const std::string& format : usual_codings()) {
      if (takes([&](Problem& p) { use_coding(p, format); }, false)) space_.codings.push_back(format);
    }
  }

  void survey_one_by_one() {
    survey_lengths();
    survey_options();
    survey_codings();
    survey_sizes();
  }

  /// A kernel may refuse a combination of things that it takes one by one, and its backward pass may take
  /// fewer lengths than its forward pass.
  void find_usual() {
    space_.usual = space_.plain;
    if (takes_as_usual(3) || takes_as_usual(2) || takes_as_usual(1)) return;
    for (int64_t& multiple = space_.backward_multiple; space_.abilities.backward && multiple < 128;) {
      multiple = 2 * std::max(multiple, space_.abilities.length_multiple);
      if (!takes_as_usual(1)) continue;
      if (!takes_as_usual(3)) takes_as_usual(2);
      return;
    }
    space_.backward_multiple = 1;
    takes_as_usual(0);
  }

 private:
  /// With so many of gradients, causality and groups.
  bool takes_as_usual(int features) {
    const Abilities& abilities = space_.abilities;
    Problem p = space_.plain;
    p.kv_len = round_up(length_from(space_.gpu ? 225 : 97, abilities), space_.backward_multiple);
    if (space_.longest_q == 0) p.q_len = p.kv_len;
    p.backward = features >= 1 && abilities.backward;
    p.causal = p.causal || (features >= 2 && abilities.has(ATTN_CAUSAL));
    if (features >= 3 && abilities.has(ATTN_GROUPED_HEADS)) {
      p.heads *= p.heads % 2 + 1;
      p.kv_heads = p.heads / 2;
    }
    Random random(0);
    complete(p, packing_of(space_.plain), space_, random);
    const bool is_taken = takes([&](Problem& changed) { changed = p; });
    if (is_taken) space_.usual = std::move(p);
    return is_taken;
  }

  Space& space_;
  const SurveyCall& call_;
  Coverage& coverage_;
  int slow_calls_ = 0;
};

void report_space(const Space& space, const Abilities& declared, Report& report) {
  const Abilities& learned = space.abilities;
  uint64_t fixed = features_of(space.plain) | learned.built_in;
  // A function's lists and parts come from its binding, and it declares none.
  for (const Option* option : kOptions) {
    if (option->is_on(space.plain) || (learned.is_function && option->make_room != nullptr))
      fixed |= option->feature;
  }
  const uint64_t v_dim = space.dim_pairs.empty() ? 0 : ATTN_V_DIM;
  if (const auto names = feature_names(~declared.features & ~fixed); !names.empty()) {
    report.assume("not declared by the kernel, so not varied: " + listed(names));
  }
  if (const auto names =
          feature_names(declared.features & ~((learned.features & ~uint64_t{ATTN_V_DIM}) | v_dim) & ~fixed);
      !names.empty()) {
    report.assume("refused by the kernel or ruled out by a flag, so not varied: " + listed(names));
  }
  if (space.compiles)
    report.assume("the kernel takes seconds to compile for a shape, so the plan has fewer shapes");
  if (!learned.backward) report.assume("no gradients are checked");
  if (learned.length_multiple > 1)
    report.assume(fmt::format("lengths are multiples of {}", learned.length_multiple));
  if (learned.requires_that(ATTN_NEEDS_SAME_LENGTH)) report.assume("Q and K have one length");
  if (learned.requires_that(ATTN_NEEDS_CONTIGUOUS)) report.assume("tensors are contiguous");
  if (learned.requires_that(ATTN_NEEDS_UNIT_COLUMN_STRIDE)) report.assume("columns have a stride of 1");
  if (learned.alignment > 0)
    report.assume(fmt::format("addresses and strides are multiples of {} bytes", learned.alignment));
}

}  // namespace

std::optional<Problem> find_plain_problem(Runner& runner, const Pins& pins, const SurveyCall& call,
                                          Report& report) {
  std::optional<Observation> first_no;
  std::optional<Problem> first_raising;
  for (Problem problem : plain_candidates(pins, runner.abilities())) {
    // Another size may suit a function's tables.
    if (!pins.shapes.empty() || !index_error(problem)) validate(problem);
    Report unused;
    declare_built_in(runner, problem, unused);
    const Abilities& abilities = runner.abilities();
    if (pins.settings_of(kAlign).empty() && abilities.has(ATTN_TOP_LEFT) && !abilities.has(ATTN_BOTTOM_RIGHT))
      problem.align = Align::top_left;
    if (pins.settings_of(kLseBase).empty()) problem.lse_base_2 = abilities.has(ATTN_LSE_BASE_2);
    const Observation observation =
        call({.subject = {problem}, .natural_order = abilities.natural_order(), .judged = false});
    const bool raises = observation.shows(Code::exception);
    if (observation.outcome == Outcome::called && !raises) {
      declare_built_in(runner, problem, report);
      return problem;
    }
    if (raises && !first_raising) first_raising = problem;
    if (!first_no || (first_no->outcome == Outcome::skipped && observation.outcome != Outcome::skipped))
      first_no = observation;
  }
  if (first_raising) {
    declare_built_in(runner, *first_raising, report);
    return first_raising;
  }
  const std::string& reason = first_no.value().reason;
  report.doubt(first_no->outcome == Outcome::undecided
                   ? reason
                   : "the kernel takes none of the plain cases: " + reason);
  return std::nullopt;
}

Space survey(Runner& runner, const Pins& pins, const Problem& plain, const SurveyCall& call, Report& report,
             const std::function<void(const Trial&)>& expect) {
  settle_guesses(runner, pins, plain, report);
  Space space{.pins = pins,
              .declared = runner.abilities(),
              .abilities = runner.abilities(),
              .gpu = runner.on_gpu(),
              .free_memory = runner.free_memory(),
              .plain = plain};
  space.plain.shared_slopes = space.abilities.limits.head_slopes;
  if (expect) {
    Space hoped = space;
    Coverage unused;
    const SurveyCall taking = [&](const Trial& trial) { return expect(trial), Observation{}; };
    Surveyor rehearsal(hoped, taking, unused);
    rehearsal.survey_one_by_one();
    rehearsal.find_usual();
  }
  Surveyor surveyor(space, call, report.coverage);
  surveyor.survey_one_by_one();

  // Whatever of these moves the diagonal shows its alignment.
  Problem uneven = plain;
  for (const Option* option : kOptions) {
    if (option->follows_diagonal && space.abilities.has(option->feature) &&
        !any_is_on(uneven, &Option::follows_diagonal))
      option->usual(uneven);
  }
  if (uneven.q_len == uneven.kv_len) uneven.kv_len *= 2;
  if (uneven.ragged()) uneven = packed_as_needed(uneven, space.abilities, plain.page_size);
  if (!follow_conventions(runner, pins.flags(), uneven, report)) {
    call({.subject = {uneven}, .natural_order = space.abilities.natural_order()});
    space.alignment_unknown = true;
  }
  space.plain.align = uneven.align;
  space.declared = runner.abilities();
  space.abilities.features |= space.declared.features & (ATTN_TOP_LEFT | ATTN_BOTTOM_RIGHT);
  surveyor.find_usual();
  report_space(space, space.declared, report);
  return space;
}

}  // namespace attn
