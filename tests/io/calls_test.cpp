#include <gtest/gtest.h>

#include "helpers.hpp"

namespace attn::test {
namespace {

using Values = std::vector<NamedValue>;
using List = std::vector<double>;

SavedCall call(const Shape& q, const Shape& kv, Values more = {}, const ReadOptions& options = {}) {
  more.insert(more.end(), {{"q", counting(q)}, {"k", counting(kv)}, {"v", counting(kv)}});
  return make_call("test", more, options);
}

/// Batch 2, 4 heads on 2, 3 queries and 5 keys.
SavedCase plain(const Values& more, Layout layout = Layout::bhsd, const ProblemFlags& flags = {}) {
  const bool heads_first = layout == Layout::bhsd;
  return call(heads_first ? Shape{2, 4, 3, 8} : Shape{2, 3, 4, 8},
              heads_first ? Shape{2, 2, 5, 8} : Shape{2, 5, 2, 8}, more, {.layout = layout, .flags = flags})
      .readings[0];
}

SavedCase wide(double input, double result, const ReadOptions& options = {}, DType stored = DType::f32) {
  const Array in = array_of({input}, stored, {1, 1});
  return make_call("test", {{"q", in}, {"k", in}, {"v", in}, {"out", array_of({result}, stored, {1, 1})}},
                   options)
      .readings[0];
}

TEST(Layouts, AreThoseThatTheShapesAllow) {
  EXPECT_EQ(call({1, 4, 6, 8}, {1, 4, 6, 8}).readings.size(), 2);
  EXPECT_EQ(call({3, 1, 1, 8}, {3, 1, 1, 8}).readings.size(), 1);
  EXPECT_EQ(call({6, 8}, {7, 8}).readings.at(0).problem.kv_len, 7);
  const SavedCall only = call({1, 3, 4, 8}, {1, 5, 4, 8});
  ASSERT_EQ(only.readings.size(), 1);
  EXPECT_EQ(only.readings[0].layout, Layout::bshd);
  EXPECT_TRUE(mentions(only.readings[0].assumed, "layout is bshd"));
  EXPECT_EQ(call({1, 4, 6, 8}, {1, 4, 6, 8}, {{"layout", "BSHD"}}).readings.at(0).problem.heads, 6);
}

TEST(Layouts, InconsistentShapesAreNamed) {
  EXPECT_ERROR(plain({{"value", counting({2, 2, 6, 8})}}), "both value and v could be v");
  EXPECT_ERROR(
      make_call("test", {{"q", counting({5, 8})}, {"k", counting({5, 8})}, {"v", counting({6, 8})}}, {}),
      "InputError: test: k and v differ in length: 5 and 6");
  EXPECT_ERROR(call({1, 3, 5, 8}, {1, 2, 4, 8}),
               "as bhsd, the 3 query heads do not divide into the 2 KV heads; as bshd");
  EXPECT_ERROR(plain({{"out", counting({2, 4, 2, 8})}}), "out has shape (2, 4, 2, 8)");
  EXPECT_ERROR(make_call("test", {{"q", counting({5, 8})}}, {}), "no k");
  EXPECT_ERROR(make_call("test", {{"x", counting({5, 8})}}, {}), "It holds x; name them with --map");
}

TEST(Layouts, AnOutputMayHaveItsRowsFirstOrItsHeadsMerged) {
  for (const Shape& shape : {Shape{2, 3, 4, 8}, Shape{2, 3, 32}}) {
    EXPECT_EQ(plain({{"out", counting(shape)}}).tensors[Role::out].at({1, 2, 1, 5}), 96 + 32 + 16 + 5);
  }
}

TEST(Layouts, LseComesInManyForms) {
  const auto at = [](const Shape& shape, Layout layout) {
    return plain({{"lse", counting(shape, DType::f32)}}, layout).tensors[Role::lse].at({1, 2, 1, 0});
  };
  for (const Layout layout : {Layout::bhsd, Layout::bshd}) {
    for (const Shape& shape : {Shape{2, 4, 3}, Shape{2, 4, 3, 1}, Shape{8, 3}, Shape{24}})
      EXPECT_EQ(at(shape, layout), 19);
    EXPECT_EQ(at({2, 4, 32}, layout), 6 * 32 + 1);
  }
  EXPECT_EQ(at({2, 3, 4}, Layout::bshd), 18);
  EXPECT_EQ(at({2, 3, 4, 1}, Layout::bshd), 18);
  EXPECT_ERROR(at({2, 4, 5}, Layout::bhsd), "lse has shape (2, 4, 5)");
}

TEST(Layouts, PackedTensorsShareTheirStorage) {
  const SavedCase saved =
      make_call("test", {{"q", counting({1, 3, 4, 8})}, {"kv", counting({1, 5, 2, 2, 8})}}, {})
          .readings.at(0);
  EXPECT_EQ(saved.tensors[Role::v].at({0, 1, 2, 3}), 64 + 16 + 8 + 3);
  EXPECT_EQ(saved.origins[Role::v].offset, 16);
  EXPECT_EQ(saved.origins[Role::v].storage, saved.origins[Role::k].storage);
  EXPECT_EQ(make_call("test", {{"qkv", counting({3, 1, 2, 5, 4})}}, {Layout::bhsd})
                .readings[0]
                .tensors[Role::k]
                .at({}),
            40);
}

TEST(Masks, Broadcast) {
  EXPECT_EQ(plain({{"attn_mask", counting({3, 5}, DType::f32)}}).tensors[Role::bias].stride,
            (Dims{0, 0, 5, 1}));
  const SavedCase padding =
      plain({{"attention_mask", array_of({1, 1, 1, 1, 1, 1, 1, 1, 0, 0}, DType::i32, {2, 5})}});
  EXPECT_EQ(padding.problem.bias, DType::boolean);
  EXPECT_EQ(padding.tensors[Role::bias].stride, (Dims{5, 0, 0, 1}));
  EXPECT_ERROR(plain({{"mask", counting({3, 5}, DType::i32)}}), "holds more than 0 and 1");
  EXPECT_ERROR(plain({{"mask", counting({3, 6})}}), "mask has shape (3, 6)");
}

TEST(Options, ThatAreUnclearOrNotModelledAreRefused) {
  EXPECT_ERROR(plain({{"window_size", 128.0}}), "InputError: test: window_size: it is no pair");
  EXPECT_EQ(
      plain({{"window_size", 128.0}}, Layout::bhsd, {{{&kWindow, {.window_left = 127, .window_right = 0}}}})
          .problem.window_left,
      127);
  EXPECT_ERROR(plain({{"scale", "big"}}), "scale: 'big' is no number");
  EXPECT_ERROR(plain({{"scale", 1.0}, {"sm_scale", 2.0}}), "both scale and sm_scale");
  EXPECT_ERROR(plain({{"rotary_cos", counting({5, 4})}}), "Inconclusive: test: rotary_cos is not modelled");
  EXPECT_ERROR(plain({{"attn_mask", Array{}}}), "Inconclusive");
  EXPECT_ERROR(plain({{"attention_chunk", 0.0}, {"score_mod", {}}}), "no error");
}

TEST(Options, SeedsKeepAllTheirBits) {
  EXPECT_EQ(plain({{"dropout_p", 0.1}, {"philox_seed", int64_t{-2}}}).problem.dropout_seed, ~uint64_t{1});
}

TEST(Gradients, AreFoundUnderTheirInputsNames) {
  const Values grads{{"grads.q", counting({2, 4, 3, 8})},
                     {"k.grad", counting({2, 2, 5, 8})},
                     {"do", counting({2, 4, 3, 8})}};
  const SavedCase saved = plain(grads);
  EXPECT_TRUE(saved.problem.backward && saved.tensors[Role::dq] && saved.tensors[Role::dk]);
  EXPECT_FALSE(plain(grads, Layout::bhsd, {{{&kBackward, {.backward = false}}}}).tensors[Role::dq]);
  EXPECT_TRUE(mentions(plain({grads[0]}).assumed, "dq cannot be judged without dout"));
}

TEST(Precision, IsTheNarrowestThatHoldsEveryValue) {
  EXPECT_EQ(wide(1.5, 1 + 0x1p-7).problem.dtype, DType::bf16);
  EXPECT_EQ(wide(1.5, 1 + 0x1p-10).problem.dtype, DType::f16);
  EXPECT_EQ(wide(1.5, NAN).problem.dtype, DType::bf16);
  EXPECT_EQ(wide(1.5, 1.1).problem.dtype, DType::f32);
  EXPECT_TRUE(mentions(wide(1.5, 1.1).assumed, "pass --precision bf16"));
  EXPECT_EQ(wide(1.1F, 1.1F, {}, DType::f64).problem.dtype, DType::f32);
  EXPECT_ERROR(wide(1.1, 1.1, {}, DType::f64), "Inconclusive");
}

TEST(Precision, OneDamagedResultDoesNotChangeIt) {
  const Array in = array_of(List(2048, 1.5), DType::f32, {64, 32});
  const Array out = converted(in, DType::f32);
  store(out.data, DType::f32, 7, 1.1);
  EXPECT_EQ(make_call("test", {{"q", in}, {"k", in}, {"v", in}, {"out", out}}, {}).readings[0].problem.dtype,
            DType::bf16);
}

TEST(Precision, InputsAreRoundedToAStatedOne) {
  const SavedCase saved = wide(1.1, 1.1, {.precision = DType::bf16});
  EXPECT_EQ(saved.tensors[Role::q].at({}), round_to(DType::bf16, 1.1));
  EXPECT_EQ(saved.tensors[Role::out].at({}), 1.1F);
}

TEST(Precision, DeviceMemoryIsNeverRead) {
  const Array q{nullptr, Element::f32, {2, 4, 3, 8}, {}, true};
  EXPECT_EQ(make_call("test", {{"q", q}, {"k", q}, {"v", q}, {"out", q}}, {}).readings[0].problem.dtype,
            DType::f32);
}

TEST(Serving, PackedSequences) {
  const SavedCall packed = call({10, 4, 8}, {12, 2, 8},
                                {{"cu_seqlens_q", List{0, 3, 3, 9}},
                                 {"cu_seqlens_k", List{0, 4, 5, 12}},
                                 {"lse", counting({4, 10}, DType::f32)}});
  ASSERT_EQ(packed.readings.size(), 1);
  EXPECT_EQ(packed.readings[0].layout, Layout::thd);
  EXPECT_EQ(describe(packed.readings[0].problem),
            "bf16, batch 3, 4 heads on 2 KV, 6 x 7, head size 8, variable length");
  EXPECT_EQ(packed.readings[0].tensors[Role::lse].at({0, 1, 2, 0}), 12);
  EXPECT_ERROR(call({10, 4, 8}, {10, 4, 8}, {{"cu_seqlens", List{0, 5, 3}}}),
               "InputError: test: cu_seqlens_q is out of order");
  EXPECT_ERROR(call({10, 4, 8}, {10, 4, 8}, {{"cu_seqlens", List{0, 5, 11}}}), "past the 10 tokens");
  EXPECT_ERROR(call({10, 4, 8}, {10, 4, 8}, {{"cu_seqlens", List{0, 0x1p32}}}), "no 32-bit integer");
  EXPECT_ERROR(call({10, 4, 8}, {10, 4, 8}, {{"cu_seqlens", List{0, 5}}, {"max_seqlen", 4.0}}),
               "above the maximum of 4");
}

TEST(Serving, PagedDecode) {
  const auto paged = [](const List& table, const List& used) {
    return call({2, 4, 8}, {5, 3, 2, 8},
                {{"page_table", array_of(table, DType::i32, {2, 2})}, {"cache_seqlens", used}});
  };
  const SavedCase saved = paged({4, 0, 2, -1}, {5, 3}).readings.at(0);
  EXPECT_EQ(describe(saved.problem),
            "bf16, batch 2, 4 heads on 2 KV, 1 x 5, head size 8, variable length, pages of 3");
  EXPECT_EQ(saved.tensors[Role::k].at({1, 1, 2, 0}), 48 + 32 + 8);
  EXPECT_ERROR(paged({5, 0, 2, -1}, {5, 3}), "block_table[0, 0] is 5, outside the 5 pages");
  EXPECT_ERROR(paged({4, 0, 2, -1}, {5, 4}), "block_table[1, 1] is -1");
  EXPECT_ERROR(paged({4, 0, 2, 1}, {7, 3}), "seqused_k[0] is 7");
}

TEST(Serving, SlopesSinksAndDescales) {
  const SavedCase saved = plain({{"alibi_slopes", List{1, 2, 3, 4}}, {"sinks", counting({4})}});
  EXPECT_EQ(saved.tensors[Role::alibi_slopes].at({1, 2, 0, 0}), 3);
  EXPECT_EQ(saved.tensors[Role::sinks].at({0, 3, 0, 0}), 3);
  const Array q = counting({2, 1, 1, 8}, DType::e4m3);
  const SavedCase fp8 = make_call("test", {{"q", q}, {"k", q}, {"v", q}, {"k_descale", 0.5}}, {}).readings[0];
  EXPECT_EQ(fp8.tensors[Role::k_descale].at({1, 0, 0, 0}), 0.5);
  EXPECT_EQ(fp8.tensors[Role::v_descale].at({1, 0, 0, 0}), 1);
  EXPECT_ERROR(plain({{"k_descale", 0.5}}), "Inconclusive");
}

}  // namespace
}  // namespace attn::test
