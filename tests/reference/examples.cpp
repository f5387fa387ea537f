#include "examples.hpp"

#include <algorithm>
#include <numeric>
#include <random>

namespace attn::testing {
namespace {

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}
  int64_t below(int64_t limit) { return static_cast<int64_t>(engine_() % limit); }
  bool one_in(int64_t odds) { return below(odds) == 0; }
  double normal() { return normal_(engine_); }
  template <class T>
  T pick(std::initializer_list<T> items) {
    return items.begin()[below(std::ssize(items))];
  }
  template <class Items>
  void shuffle(Items& items) {
    std::ranges::shuffle(items, engine_);
  }

 private:
  std::mt19937_64 engine_;
  std::normal_distribution<double> normal_;
};

void lay_out(Example& example, Role role, bool tidy, Dice& dice) {
  const Dims size = example.problem.shape_of(role);
  const DType dtype = example.problem.dtype_of(role);
  std::array<int, 4> order{kBatch, kHead, kRow, kColumn};
  Dims padded = size;
  int64_t offset = 0;
  if (!tidy && dice.one_in(3)) dice.shuffle(order);
  if (dice.one_in(4)) padded[dice.below(tidy ? 3 : 4)] += 1;
  if (!tidy && dice.one_in(3)) offset = dice.below(8);
  Dims stride = dense_strides(padded, order);
  if (dice.one_in(6)) stride[kHead] = 0;
  for (int axis = 0; axis < 4; ++axis) {
    if ((example.problem.summed_axes(role) >> axis & 1U) != 0) stride[axis] = 0;
  }
  std::vector<std::byte>& memory = example.memory[role];
  memory.assign((count_of(padded) + offset + 1) * size_of(dtype), std::byte{0xff});
  example.inputs[role] = {&memory[offset * size_of(dtype)], dtype, size, stride, true};
}

double draw(const Problem& problem, Role role, Dice& dice) {
  if (role == Role::dropout_keep || (role == Role::bias && problem.bias == DType::boolean)) {
    return dice.one_in(3) ? 0 : 1;
  }
  if (role == Role::bias && !is_scaled(problem.dtype_of(role)) && dice.one_in(8)) return -HUGE_VAL;
  if (role == Role::alibi_slopes) return std::abs(dice.normal()) / 8;
  if (role >= Role::q_descale && role <= Role::v_descale) return 0.5 + std::abs(dice.normal());
  return dice.normal();
}

void fill_rows(const Problem& problem, Role role, const TensorView& tensor, Dice& dice) {
  const auto fill = [&](int64_t batch, int64_t row) {
    for (int64_t head = 0; head < tensor.size[kHead]; ++head) {
      for (int64_t c = 0; c < tensor.size[kColumn]; ++c)
        tensor.set({batch, head, row, c}, draw(problem, role, dice));
    }
  };
  if (role > Role::dout) {
    for (int64_t i = 0; i < tensor.size[kBatch] * tensor.size[kRow]; ++i) {
      fill(i / tensor.size[kRow], i % tensor.size[kRow]);
    }
    return;
  }
  for (int64_t b = 0; b < problem.batch; ++b) {
    const Sequence s = problem.sequence(b);
    const bool keys = role == Role::k || role == Role::v;
    for (int64_t i = 0; i < (keys ? s.kv_len : s.q_len); ++i) {
      if (keys && problem.paged()) {
        fill(problem.block_table[b * problem.pages_per_sequence() + i / problem.page_size],
             i % problem.page_size);
      } else {
        fill(keys ? s.kv_batch : s.q_batch, (keys ? s.kv_begin : s.q_begin) + i);
      }
    }
  }
}

std::vector<int32_t> random_offsets(int64_t batch, int64_t longest, int64_t& tokens, Dice& dice) {
  std::vector<int32_t> offsets{static_cast<int32_t>(dice.below(2))};
  for (int64_t i = 0; i < batch; ++i) {
    offsets.push_back(offsets.back() + static_cast<int32_t>(dice.one_in(4) ? 0 : dice.below(longest + 1)));
  }
  tokens = offsets.back() + dice.below(3);
  return offsets;
}

void make_ragged(Problem& p, Dice& dice) {
  const bool paged = dice.one_in(3);
  if (dice.one_in(2)) p.cu_seqlens_q = random_offsets(p.batch, p.q_len, p.q_tokens, dice);
  if (!paged && dice.one_in(2)) p.cu_seqlens_k = random_offsets(p.batch, p.kv_len, p.kv_tokens, dice);
  if (paged || dice.one_in(2)) {
    std::vector<int32_t> used(p.batch);
    for (int64_t i = 0; i < p.batch; ++i)
      used[i] = static_cast<int32_t>(dice.below(p.sequence(i).kv_len + 1));
    p.seqused_k = used;
  }
  if (!paged) return;
  p.backward = false;
  p.page_size = dice.pick({1, 5, 16, 256});
  const int64_t width = ceil_div(p.kv_len, p.page_size) + 1;
  p.pages = p.batch * width;
  p.block_table.resize(p.pages);
  std::iota(p.block_table.begin(), p.block_table.end(), 0);
  dice.shuffle(p.block_table);
  for (int64_t i = 0; i < p.batch; ++i) p.block_table[i * width + width - 1] = -1;
}

Problem random_problem(Dice& dice) {
  Problem p;
  p.dtype =
      dice.pick({DType::bf16, DType::bf16, DType::f16, DType::f16, DType::f32, DType::e4m3, DType::e5m2});
  p.batch = dice.pick({1, 1, 2, 3});
  p.kv_heads = dice.pick({1, 2});
  p.heads = p.kv_heads * dice.pick({1, 1, 2, 3});
  p.q_len = dice.pick({0, 1, 2, 7, 17, 32, 33, 70});
  p.kv_len = dice.pick({0, 1, 3, 31, 64, 65, 97, 140});
  p.head_dim = dice.pick({1, 3, 8, 16, 24, 33, 64, 128});
  p.v_dim = dice.one_in(2) ? p.head_dim : dice.pick({1, 5, 16, 40, 128});
  if (dice.one_in(8)) {
    p.head_dim = dice.pick({129, 192, 256, 576, 1024});
    p.v_dim = dice.pick({64, 136, 512, 575, 1023});
    p.batch = p.kv_heads = 1;
    p.heads = dice.pick({1, 2});
  } else if (dice.one_in(8)) {
    p.q_len = dice.pick({1, 3});
    p.kv_len = 300 + dice.below(900);
  }
  p.causal = dice.one_in(2);
  p.align = dice.pick({Align::top_left, Align::bottom_right});
  if (dice.one_in(4)) p.window_left = dice.below(80);
  if (dice.one_in(4)) p.window_right = dice.below(40);
  if (dice.one_in(3)) p.scale = dice.pick({0.0, -0.125, 0.3, 2.0});
  if (dice.one_in(6)) p.softcap = dice.pick({1.0, 30.0});
  if (dice.one_in(5)) p.bias = dice.pick({DType::boolean, DType::f32, DType::f16, DType::bf16, DType::f64});
  if (dice.one_in(8)) p.dropout = dice.pick({0.1, 0.7});
  p.alibi = dice.one_in(8);
  p.sinks = dice.one_in(5);
  p.lse_base_2 = dice.one_in(5);
  p.backward = p.can_have_gradients() && !dice.one_in(4);
  if (dice.one_in(8)) p.diagonal = dice.below(61) - 20;
  if (dice.one_in(8)) p.chunk = dice.pick({1, 20, 64});
  if (dice.one_in(4)) add_mask_function(p);
  if (dice.one_in(5) && p.softcap == 0) add_score_function(p);
  if (dice.one_in(3)) make_ragged(p, dice);
  if (!dice.one_in(3) && !p.ragged()) p.bias_gradient = dice.pick({0, 1, 3, 6});
  p.sink_gradient = !dice.one_in(3);
  return p;
}

}  // namespace

// Whole tiles are hidden, shown, and partly shown.
bool example_mask(int64_t batch, int64_t head, int64_t row, int64_t key) {
  return (row / 40 + key / 70 + batch) % 2 == 0 || key == row + head;
}

void add_mask_function(Problem& problem) {
  const Term row = Term::of(Op::row);
  const Term key = Term::of(Op::key);
  const Term block = floor_divide(row, 40) + floor_divide(key, 70) + Term::of(Op::batch);
  problem.mask_mod = {equal(block % 2, 0) | equal(key, row + Term::of(Op::head)), "blocks"};
}

double example_term(int64_t head, int64_t row, int64_t key) {
  return static_cast<double>(std::clamp<int64_t>(row - key, -4, 4) + 5 + head % 2) / 8;
}

void add_score_function(Problem& problem) {
  std::vector<double> terms(18);
  for (int64_t i = 0; i < 18; ++i) terms[i] = example_term(i / 9, i % 9, 4);
  const Term score = Term::of(Op::score);
  const Term parity = Term::of(Op::head) % 2;
  const Term distance = clamp(Term::of(Op::row) - Term::of(Op::key), -4, 4);
  const Term term = Term::lookup({DType::f32, {2, 9}, terms}, {parity, distance + 4});
  problem.score_mod = {select(equal(parity, 0), score + term, score * term), "relative"};
}

Example example_of(const Problem& problem, uint64_t seed) {
  validate(problem);
  Dice dice(seed);
  const bool tidy = seed % 2 == 0;
  Example example{problem, ErrorModel::standard(problem)};
  for (const Role role : kRoles) {
    if (!is_input(role) || !problem.uses(role) || problem.dtype_of(role) == DType::i32) continue;
    lay_out(example, role, tidy, dice);
    fill_rows(problem, role, example.inputs[role], dice);
  }
  return example;
}

Example random_example(uint64_t seed) {
  Dice dice(mix(seed, 1));
  Example example = example_of(random_problem(dice), seed);
  example.model.replay = dice.one_in(4);
  if (dice.one_in(12)) example.model.score = 0x1p-11;
  example.problem.kv_head_modulo = dice.one_in(8);
  return example;
}

void scale_input(Example& example, Role role, double factor) {
  const TensorView tensor = example.inputs[role].without_broadcast();
  for (int64_t i = 0; i < tensor.count(); ++i) {
    const Dims at = unflatten(i, tensor.size);
    tensor.set(at, tensor.at(at) * factor);
  }
}

}  // namespace attn::testing
