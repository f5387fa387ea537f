// Calls in the serving forms, built by hand from the plug-in header's words.
#include "tests/kernels/witness.hpp"

namespace attn::kernels::test {
namespace {

/// Of row-major elements, which must outlive it.
template <class T>
AttnTensor dense(std::vector<T>& elements, int32_t dtype, Shape size) {
  return {sizeof(AttnTensor),
          elements.data(),
          dtype,
          {size[0], size[1], size[2], size[3]},
          {size[1] * size[2] * size[3], size[2] * size[3], size[3], 1}};
}

/// V in MXFP4, with two blocks in each row.
bool reads_fp4(const Plugin& plugin) {
  constexpr std::array<double, 16> kValues{0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
  Call call(plugin, {.heads = 1, .kv_heads = 1, .kv_len = 9});
  std::vector<uint8_t> pairs(size_t{9} * 32);
  std::vector<uint8_t> exponents(size_t{9} * 2);
  for (size_t i = 0; i < pairs.size(); ++i) pairs[i] = static_cast<uint8_t>(i * 37);
  for (size_t i = 0; i < exponents.size(); ++i) exponents[i] = static_cast<uint8_t>(124 + i % 3);
  call.v.for_each([&](Shape at) {
    const int code = pairs[at[2] * 32 + at[3] / 2] >> at[3] % 2 * 4 & 15;
    call.v.set(at, std::ldexp(kValues.at(code), exponents[at[2] * 2 + at[3] / 32] - 127));
  });
  const AttnTensor codes = dense(pairs, ATTN_E2M1_PAIR, {1, 1, 9, 32});
  const AttnTensor scales = dense(exponents, ATTN_E8M0, {1, 1, 9, 2});
  return runs_right(call, [&](AttnCall& arguments) {
    arguments.v = &codes, arguments.v_scales = &scales, arguments.v_global_scale = 1;
  });
}

/// One row of ones for the last slot, and one that pads.
bool appends_one_row(const Plugin& plugin) {
  Call call(plugin, {.dtype = DType::f32, .heads = 1, .kv_heads = 1, .q_len = 2, .kv_len = 9});
  const double first = call.k.get({});
  std::vector<float> ones(size_t{2} * 64, 1);
  std::vector<int32_t> slots{8, -1};
  const AttnTensor rows = dense(ones, ATTN_F32, {1, 1, 2, 64});
  const AttnTensor table = dense(slots, ATTN_I32, {1, 1, 2, 1});
  return runs_right(call,
                    [&](AttnCall& arguments) {
                      arguments.append = 1;
                      arguments.k_new = arguments.v_new = &rows, arguments.new_slots = &table;
                    }) &&
         call.k.get({0, 0, 8, 5}) == 1 && call.v.get({0, 0, 8, 5}) == 1 && call.k.get({}) == first;
}

/// All three keys, with padding among them, and one of them again past the count.
bool follows_a_list_of_slots(const Plugin& plugin) {
  Call call(plugin, {.q_len = 1, .kv_len = 3});
  std::vector<int32_t> lanes{2, -1, 0, 1, 0};
  std::vector<int32_t> count{4};
  const AttnTensor list = dense(lanes, ATTN_I32, {1, 1, 1, 5});
  const AttnTensor counts = dense(count, ATTN_I32, {1, 1, 1, 1});
  return runs_right(
      call, [&](AttnCall& arguments) { arguments.slot_lists = &list, arguments.list_counts = &counts; });
}

/// Head h sees block h of two.
bool follows_lists_of_blocks(const Plugin& plugin) {
  Call call(plugin, {.q_len = 8, .kv_len = 8, .bias = DType::boolean});
  call.bias.for_each([&](Shape at) { call.bias.set(at, at[3] / 4 == at[1] ? 1 : 0); });
  std::vector<int32_t> lanes{0, 1, 1, 0};
  std::vector<int32_t> count{1, 1};
  const AttnTensor lists = dense(lanes, ATTN_I32, {1, 2, 1, 2});
  const AttnTensor counts = dense(count, ATTN_I32, {1, 2, 1, 1});
  return runs_right(call, [&](AttnCall& arguments) {
    arguments.bias = nullptr, arguments.block_lists = &lists, arguments.list_counts = &counts;
    arguments.list_rows = 8, arguments.list_keys = 4;
  });
}

Witness merging(std::vector<float> outs, std::vector<float> lses, double expected) {
  return [=](const Plugin& plugin) mutable {
    Call call(plugin, {.dtype = DType::f32, .heads = 1, .kv_heads = 1, .q_len = 1, .v_dim = 1});
    const AttnTensor part_out = dense(outs, ATTN_F32, {std::ssize(outs), 1, 1, 1});
    const AttnTensor part_lse = dense(lses, ATTN_F32, {std::ssize(outs), 1, 1, 1});
    const AttnStatus status = call.run([&](AttnCall& arguments) {
      arguments.q = arguments.k = arguments.v = nullptr;
      arguments.merge_parts = std::ssize(outs), arguments.part_out = &part_out,
      arguments.part_lse = &part_lse;
    });
    return status == ATTN_OK && std::abs(call.out.get({}) - expected) < 1e-5;
  };
}

}  // namespace

std::map<std::string, Witness> serving_witnesses() {
  return {{"nibbles-swapped", reads_fp4},
          {"first-block-scale", reads_fp4},
          {"append-keys-only", appends_one_row},
          {"append-padding", appends_one_row},
          {"slot-count-ignored", follows_a_list_of_slots},
          {"padding-ends-list", follows_a_list_of_slots},
          {"blocks-of-first-head", follows_lists_of_blocks},
          {"merge-odd-part", merging({1, 2, 4}, {0, 0, std::log(2.F)}, 2.75)},
          {"merge-empty-nan", merging({0, 0}, {-INFINITY, -INFINITY}, 0)}};
}

}  // namespace attn::kernels::test
