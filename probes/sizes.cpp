#include "probes/packing.hpp"
#include "probes/registry.hpp"

namespace attn {
namespace {

/// The sizes of real models, each on one axis, with the others thin. Lengths end just past a power of two.
class Sizes {
 public:
  Sizes(const Trial& base, const Scope& scope, Random& random)
      : base_(generated_like(base)), scope_(scope), abilities_(scope.abilities), random_(random) {
    base_.subject.recipe = {.seed = base.subject.recipe.seed};
    Problem& p = base_.problem();
    p.bias.reset();
    p.backward = abilities_.backward && p.can_have_gradients();
    p.causal = p.causal && !abilities_.has(ATTN_CAUSAL);
  }

  void add_heads() {
    add({1, 128, 8, 17, 65}, {.causal = true});
    add({1, 64, 1, 33, 33}, {.causal = true});
    if (scope_.keeps_shape) return;
    add({1, 32, 4, 65, 65});
    add({1, 128, 128, 17, 17});
    add({scope_.gpu ? 72 : 2, 32, 8, 1, scope_.gpu ? 8193 : 2049}, {.forward_only = true});
    if (scope_.gpu) add({2, 32, 8, 2048, 2048}, {.causal = true});
  }

  void add_batches() {
    add({67, 2, 2, 33, 33}, {.causal = true});
    if (!scope_.keeps_shape) add({258, 1, 1, 17, 17});
  }

  void add_lengths() {
    const int64_t most_keys = (scope_.gpu ? 131072 : 32768) + 65;
    add({1, 1, 1, 2177, 2177}, {.causal = true});
    if (uneven()) add({1, 1, 1, 17, most_keys});
    if (uneven() && !(scope_.keeps_shape && scope_.gpu)) add({1, 1, 1, 32833, 65});
    if (uneven() && !scope_.keeps_shape) {
      add({1, 2, 1, 1, most_keys}, {.forward_only = true});
      add({1, 1, 1, top_left() ? 32833 : 17, top_left() ? 65 : most_keys}, {.causal = true});
    }
    if (scope_.gpu && !scope_.keeps_shape) add({1, 1, 1, 8257, 8257}, {.causal = true});
    // A plain kernel holds all the scores, for which a CPU has neither the time nor the memory.
    const int64_t side = scope_.gpu ? 32833 : (uneven() ? 4161 : 8257);
    add({1, 1, 1, side, side}, {.causal = true, .forward_only = true});
    if (!uneven()) add({1, 1, 1, side, side}, {.forward_only = true});
  }

  void add_windows() {
    if (!abilities_.has(ATTN_WINDOW)) return;
    add({1, 1, 1, 641, 641}, {.causal = true, .window = 256});
    add({1, 1, 1, 1217, 1217}, {.window = 1024});
    // The window must hide keys that would weigh much, so that few rows show whether it does.
    if (uneven()) add({1, 1, 1, top_left() ? 4161 : 17, top_left() ? 129 : 8193}, {.window = 4096});
    add({1, 1, 1, 4609, 4609}, {.causal = true, .window = 4096, .forward_only = !scope_.gpu});
  }

  std::vector<Trial> trials() && { return std::move(trials_); }

 private:
  struct Shape {
    int64_t batch, heads, kv_heads, q_len, kv_len;
  };
  struct Options {
    bool causal = false;
    int64_t window = -1;
    bool forward_only = false;
  };

  bool uneven() const { return !abilities_.requires_that(ATTN_NEEDS_SAME_LENGTH); }
  bool top_left() const { return base_.problem().align == Align::top_left; }

  void add(const Shape& shape) { add(shape, {}); }
  void add(const Shape& shape, const Options& options) {
    Trial trial = base_;
    Problem& p = trial.problem();
    p.batch = shape.batch;
    if (!scope_.keeps_heads) {
      p.heads = shape.heads;
      p.kv_heads = abilities_.has(ATTN_GROUPED_HEADS) ? shape.kv_heads : shape.heads;
    }
    share_heads_within(abilities_.limits, p);
    p.kv_len = length_from(uneven() ? shape.kv_len : std::min(shape.q_len, shape.kv_len), abilities_);
    p.q_len = uneven() ? (shape.q_len == 1 ? 1 : length_from(shape.q_len, abilities_)) : p.kv_len;
    if (scope_.longest_q > 0) p.q_len = std::min(p.q_len, scope_.longest_q);
    const int64_t most_scores = int64_t{1} << (scope_.gpu ? 30 : 25);
    if (p.heads > shape.heads && p.batch * p.heads * p.q_len * p.kv_len > most_scores) return;
    p.causal = p.causal || (options.causal && abilities_.has(ATTN_CAUSAL));
    if (options.window >= 0) {
      p.window_left = options.window;
      p.window_right = p.causal ? 0 : options.window;
    }
    p.backward = p.backward && !options.forward_only;
    trial.sampled = options.forward_only && p.q_len > 4096;
    pack(p, packing_of(base_.problem()), abilities_, random_);
    trials_.push_back(std::move(trial));
  }

  Trial base_;
  const Scope& scope_;
  const Abilities& abilities_;
  Random& random_;
  std::vector<Trial> trials_;
};

std::vector<Trial> derive(const Trial& base, const Scope& scope, Random& random) {
  Sizes sizes(base, scope, random);
  sizes.add_heads();
  sizes.add_batches();
  sizes.add_lengths();
  sizes.add_windows();
  std::vector<Trial> trials = std::move(sizes).trials();
  if (scope.turn > 0) random.shuffle(trials);
  return trials;
}

}  // namespace

Probe sizes_probe() {
  return {.name = "sizes",
          .question = "is it right at the lengths, heads, groups, windows and batches of real models?",
          .derive = derive,
          .essential = Probe::kAll,
          .is_costly = true,
          .avoids = ATTN_DROPOUT};
}

}  // namespace attn
