#include <numeric>

#include "tests/device/each_device.hpp"
#include "tests/diagnose/sample.hpp"

namespace attn {
namespace {

using testing::Sample;
using Edit = std::function<void(Problem&)>;

Problem sized(int64_t q_len, int64_t kv_len, const Edit& edit = [](Problem&) {}) {
  Problem p{
      .batch = 2, .heads = 2, .kv_heads = 2, .q_len = q_len, .kv_len = kv_len, .head_dim = 32, .v_dim = 32};
  edit(p);
  return p;
}

void causal(Problem& p) { p.causal = true; }
void window(Problem& p) { p.window_left = p.window_right = 9; }
void grouped(Problem& p) { p.heads = 6; }
void alibi(Problem& p) { p.alibi = p.causal = true; }
void biased(Problem& p) { p.bias = DType::f32; }
void fp8(Problem& p) { p.dtype = DType::e4m3; }
void fp32(Problem& p) { p.dtype = DType::f32; }

void ragged(Problem& p) {
  p.batch = 4;
  p.cu_seqlens_q = {0, 5, 5, 25, 40};
  p.cu_seqlens_k = {0, 70, 80, 230, 250};
  p.q_tokens = 43;
  p.kv_tokens = 251;
}

void paged(Problem& p) {
  p.page_size = 16;
  p.pages = p.batch * ceil_div(p.kv_len, p.page_size);
  p.seqused_k = {static_cast<int32_t>(p.kv_len), static_cast<int32_t>(p.kv_len - 3)};
  p.block_table.resize(p.pages);
  std::iota(p.block_table.rbegin(), p.block_table.rend(), 0);
}

/// Slots of no sequence hold NaN, which a fault would only spread.
void fill_unused_slots(Sample& sample) {
  for (const Role role : {Role::k, Role::v}) {
    sample.change(role, [](const Dims& at, double x) { return std::isnan(x) ? Distribution{}.at(at) : x; });
  }
}

class Diagnose : public OnDevice {
 protected:
  /// The key, the text and the flags, so that one comparison shows them all.
  std::string cause_of(const Sample& sample) {
    const std::optional<Diagnosis> found = sample.diagnose_on(*device);
    if (!found) return "none";
    return std::string(name_of(found->cause)) + (is_shortcut(found->cause) ? " (shortcut): " : ": ") +
           found->text + " [" + found->flags + "]";
  }

  void expect(const Sample& sample, const std::string& key, const std::string& words = "") {
    const std::string cause = cause_of(sample);
    EXPECT_TRUE(cause.starts_with(key) && cause.find(words) != std::string::npos)
        << describe(sample.problem) << "\n  wanted " << key << " with '" << words << "'\n  got " << cause
        << "\n  at " << sample.excess() << " times the allowance";
  }

  /// With all results, and with out alone where that shows the fault.
  void expect_defect(const char* defect, Problem problem, const std::string& key,
                     const std::string& words = "") {
    SCOPED_TRACE(defect);
    problem.backward = !problem.paged() && problem.dtype != DType::e4m3;
    Sample sample(problem);
    fill_unused_slots(sample);
    sample.run(defect);
    expect(sample, key, words);
    for (const Role role : {Role::lse, Role::dq, Role::dk, Role::dv}) sample.inputs[role] = {};
    if (sample.excess() > 1) expect(sample, key, words);
  }

  /// The healthy kernel computes `computed`, and is asked for that problem after `ask`.
  void expect_misread(const Problem& computed, const Edit& ask, const std::string& key,
                      const std::string& words = "") {
    Sample sample(computed);
    sample.run();
    ask(sample.problem);
    expect(sample, key, words);
  }
};

TEST_P(Diagnose, NamesTheFlagsOfAnotherConvention) {
  const auto plain = [](Problem& p) { p = sized(p.q_len, p.kv_len); };
  expect_misread(sized(70, 70, causal), plain, "causal:", "[--causal]");
  expect_misread(sized(70, 70), causal, "not-causal", "[--no-causal]");
  Problem top_left = sized(30, 70, causal);
  top_left.align = Align::top_left;
  expect_misread(top_left, plain, "causal:", "[--causal --align top-left]");
  top_left.scale = 0.3;
  expect_misread(top_left, plain, "causal:", "[--causal --align top-left --scale 0.3]");
  expect_defect("top-left", sized(30, 70, causal), "other-alignment", "[--align top-left]");
  expect_defect("top-left", sized(20, 150, [](Problem& p) { ragged(p), window(p); }), "other-alignment");
  expect_defect("lse-base-2", sized(30, 70), "lse-base", "[--lse-base 2]");
  expect_misread(sized(30, 70), [](Problem& p) { p.lse_base_2 = true; }, "lse-base", "[--lse-base e]");
}

TEST_P(Diagnose, FindsSwappedHeadsAndRows) {
  Sample sample(sized(40, 40, [](Problem& p) { p.backward = true; }));
  sample.run();
  for (TensorView& tensor : sample.inputs.items) {
    std::swap(tensor.size[kHead], tensor.size[kRow]);
    std::swap(tensor.stride[kHead], tensor.stride[kRow]);
  }
  sample.problem = sized(2, 2, [](Problem& p) { p.heads = p.kv_heads = 40, p.backward = true; });
  expect(sample, "swapped-layout", "[--layout bshd]");
}

TEST_P(Diagnose, FindsIgnoredOptions) {
  expect_defect("bias-ignored", sized(30, 70, biased), "bias-ignored", "the bias");
  expect_defect("bias-ignored", sized(30, 70, [](Problem& p) { p.bias = DType::boolean; }), "bias-ignored",
                "the mask");
  expect_defect("softcap-ignored", sized(30, 70, [](Problem& p) { p.softcap = 5; }), "softcap-ignored");
  expect_defect("scale-ignored", sized(30, 70, [](Problem& p) { p.scale = 0.4; }), "scale-ignored");
  expect_defect("sink-ignored", sized(30, 70, [](Problem& p) { p.sinks = true; }), "sinks-ignored");
  expect_defect("alibi-sign", sized(30, 70, alibi), "alibi-sign");
  expect_misread(sized(70, 70), window, "window-ignored");

  Sample sample(sized(30, 70, alibi));
  sample.problem.alibi = false;
  sample.run();
  sample.problem.alibi = true;
  expect(sample, "alibi-ignored");
}

TEST_P(Diagnose, FindsAMisreadBias) {
  const auto expect_read_as = [&](const std::function<void(TensorView&)>& misread, const char* key) {
    Sample sample(sized(40, 40, biased));
    const TensorView given = sample.inputs[Role::bias];
    misread(sample.inputs[Role::bias]);
    sample.run();
    sample.inputs[Role::bias] = given;
    expect(sample, key);
  };
  expect_read_as([](TensorView& bias) { bias.stride[kBatch] = 0; }, "bias-shared");
  expect_read_as([](TensorView& bias) { std::swap(bias.stride[kRow], bias.stride[kColumn]); },
                 "bias-transposed");

  Sample sample(sized(40, 40, biased));
  sample.run();
  scale_input(sample, Role::bias, 1 / sample.problem.softmax_scale());
  expect(sample, "bias-scaled", "before the scale");
}

TEST_P(Diagnose, NamesAnInvertedMaskAndInterleavedHeads) {
  Sample sample(sized(30, 70, [](Problem& p) { p.bias = DType::boolean; }));
  sample.run();
  sample.change(Role::bias, [](const Dims&, double seen) { return 1 - seen; });
  expect(sample, "inverted-mask", "[--mask-inverted]");
  sample.problem.mask_inverted = true;
  EXPECT_LT(sample.excess(), 1);
  expect_defect("head-modulo", sized(30, 70, grouped), "head-mapping", "[--kv-head-order modulo]");
  expect_misread(
      sized(30, 70, grouped), [](Problem& p) { p.kv_head_modulo = true; }, "head-mapping", "grouped]");
}

TEST_P(Diagnose, FindsRightValuesInWrongPlaces) {
  using Source = std::function<std::pair<Dims, double>(Dims)>;  // Where a value comes from, and its factor.
  const auto expect_moved = [&](const Source& source, const std::string& key, const std::string& words) {
    Sample right(sized(48, 70));
    right.run();
    Sample sample(right.problem);
    sample.run();
    sample.change(Role::out, [&](const Dims& at, double) {
      const auto [from, factor] = source(at);
      return factor * right.inputs[Role::out].at(from);
    });
    expect(sample, key, words);
  };
  const auto along = [](int axis, int64_t (*from)(int64_t)) {
    return [=](Dims at) { return at[axis] = from(at[axis]), std::pair(at, 1.0); };
  };
  expect_moved([](Dims at) { return std::pair(at, at[kColumn] < 24); }, "zeroed-columns", "columns 24 to 31");
  expect_moved([](Dims at) { return std::pair(at, at[kRow] / 16 != 1); }, "zeroed-rows", "rows 16 to 31");
  expect_moved([](Dims at) { return std::pair(at, at[kRow] < 32 || at[kColumn] < 16); }, "zeroed-columns",
               "columns 16 to 31 in rows 32 to 47");
  expect_moved([](Dims at) { return std::pair(at, 1 + at[kHead]); }, "head-factor",
               "2 times the right value in head 1");
  expect_moved(along(kHead, [](int64_t) -> int64_t { return 0; }), "other-head",
               "head 1 has that of batch 0, head 0");
  expect_moved(along(kColumn, [](int64_t i) { return (i + 30) % 32; }), "moved-columns", "shifted by 2");
  expect_moved(along(kColumn, [](int64_t i) { return i ^ 1; }), "moved-columns", "permuted");
  expect_moved(along(kRow, [](int64_t i) { return (i + 16) % 48; }), "moved-rows", "shifted by -16");
  expect_moved(
      [](Dims at) {
        const int64_t step = at[kColumn] % 8 - at[kRow] % 8;
        return at[kRow] += step, at[kColumn] -= step, std::pair(at, 1.0);
      },
      "shuffled-tiles", "each 8 x 8 tile");
  expect_moved([](Dims at) { return std::pair(at, 1 + (at[kRow] + at[kColumn]) % 3); }, "none", "");
}

TEST_P(Diagnose, FindsEdgesThatAreOffByOne) {
  expect_defect("causal-off-by-one", sized(70, 70, causal), "causal-off-by-one", "also sees");
  expect_defect("window-off-by-one", sized(70, 90, window), "window-off-by-one", "shorter on the left");
  expect_defect("window-off-by-one", sized(70, 70, [](Problem& p) { p.window_left = 0; }),
                "window-off-by-one");
  expect_misread(
      sized(70, 70, window), [](Problem& p) { --p.window_right; }, "window-off-by-one",
      "longer on the right");
}

TEST_P(Diagnose, FitsTheScale) {
  const auto large = [](Problem& p) { p.scale = 0.5; };
  expect_defect("scale-half-percent", sized(70, 200, large), "wrong-scale", "[--scale 0.502");
  expect_defect("scale-one-percent", sized(70, 200, large), "wrong-scale", "[--scale 0.505]");
  expect_defect("scale-half-percent", sized(70, 70, [&](Problem& p) { large(p), fp32(p); }), "wrong-scale",
                "[--scale 0.5025]");
  const auto usual = [](Problem& p) { p.scale.reset(); };
  expect_misread(sized(70, 70, [](Problem& p) { p.scale = 1; }), usual, "wrong-scale", "not scaled");
  expect_misread(sized(70, 70, [](Problem& p) { p.scale = 0.07; }), usual, "wrong-scale", "[--scale 0.07]");
}

TEST_P(Diagnose, FindsWrongHeads) {
  expect_defect("head-modulo", sized(30, 70, grouped), "head-mapping", "h mod 2");
  expect_defect("group-not-summed", sized(30, 70, grouped), "group-not-summed", "last head");
  expect_defect("descale-head", sized(30, 70, fp8), "descale-shared", "KV head");
}

TEST_P(Diagnose, FindsFaultsOfTheLastTile) {
  expect_defect("drop-tail", sized(30, 97), "dropped-tail", "last 33 keys");
  expect_defect("drop-tail", sized(65, 65, causal), "dropped-tail", "last key");
  expect_defect("drop-tail", sized(20, 150, ragged), "dropped-tail");
  expect_defect("drop-tail", sized(1, 150, paged), "dropped-tail");
  expect_defect("attend-padding", sized(30, 97), "padding-attended", "31 keys");
  expect_defect("attend-padding", sized(30, 70, biased), "padding-attended", "58 keys");
  expect_defect("attend-padding", sized(20, 150, ragged), "padding-attended");
  expect_defect("attend-padding", sized(1, 150, paged), "padding-attended");
}

TEST_P(Diagnose, SaysWhichKeysAreLostAndWhere) {
  expect_defect("lose-one-key", sized(30, 70), "lost-key", "key 35 in every row");
  expect_defect("lose-one-key", sized(300, 300, causal), "lost-key", "key 150 in rows 256 to 299");
  expect_defect("lose-key-tile", sized(256, 300), "skipped-tile", "keys 128 to 191 in rows 128 to 255");
  expect_defect("lose-key-tile", sized(1, 300, paged), "skipped-tile", "keys 128 to 191");
  expect_defect("late-diagonal", sized(256, 256, causal), "lost-diagonal", "rows 192 to 255");
}

TEST_P(Diagnose, FindsWrongPages) {
  expect_defect("pages-in-order", sized(2, 70, paged), "pages-in-order");
  Problem p{.q_len = 2,
            .kv_len = 4,
            .head_dim = 8,
            .v_dim = 8,
            .seqused_k = {4},
            .block_table = {3, 65540, 9, 65537},
            .page_size = 1,
            .pages = 65541};
  expect_defect("page-16", p, "page-truncated");
}

TEST_P(Diagnose, FindsIgnoredStridesAndLengths) {
  Sample sample(sized(30, 70, [](Problem& p) { p.backward = true; }));
  TensorView& dout = sample.inputs[Role::dout];
  dout.stride = dense_strides(dout.size, {kBatch, kRow, kHead, kColumn});
  sample.memory[Role::dout].resize(dout.span_bytes());
  dout.data = sample.memory[Role::dout].data();
  sample.change(Role::dout, [](const Dims& at, double) { return Distribution{}.at(at); });
  sample.run("assumes-dense-dout");
  expect(sample, "strides-ignored", "dout");
  expect_misread(sized(30, 70), [](Problem& p) { p.seqused_k = {50, 61}; }, "seqused-ignored");
}

TEST_P(Diagnose, FindsAFactorOnAResult) {
  Sample sample(sized(30, 70, [](Problem& p) { p.backward = true; }));
  sample.run();
  scale_input(sample, Role::dq, 8);
  expect(sample, "constant-factor", "dq is 8 times");
}

TEST_P(Diagnose, NamesShortcuts) {
  expect_defect("q-scaled-16", sized(70, 200, [](Problem& p) { p.scale = 1.3; }),
                "scaled-in-16-bits (shortcut)", "Q times");

  const auto expect_on_offset_values = [&](const char* defect, DType dtype, int64_t keys, const char* key) {
    Sample sample(sized(70, keys, [&](Problem& p) { p.dtype = dtype; }));
    sample.change(Role::v,
                  [](const Dims& at, double x) { return x + 3 + static_cast<double>(at[kColumn]) / 8; });
    sample.run(defect);
    expect(sample, key);
  };
  expect_on_offset_values("truncate", DType::bf16, 512, "truncation (shortcut)");
  expect_on_offset_values("fp16-accumulator", DType::f16, 1024, "16-bit-accumulation (shortcut)");

  Sample exact(sized(70, 70, fp32));
  Sample cut(exact.problem);
  for (const Role role : {Role::q, Role::k, Role::v}) {
    cut.change(role, [](const Dims&, double x) {
      return bits_as<float>(bits_as<uint32_t>(static_cast<float>(x)) >> 13 << 13);
    });
  }
  cut.run();
  exact.inputs[Role::out] = cut.inputs[Role::out];
  expect(exact, "tf32 (shortcut)");
}

TEST_P(Diagnose, GivesNoCauseForARightResult) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    Problem problem = testing::random_example(seed).problem;
    problem.dropout = 0;
    problem.lse_base_2 = problem.kv_head_modulo = false;
    Sample sample(problem, seed);
    sample.run();
    expect(sample, "none");
  }
}

TEST_P(Diagnose, NamesOperandsIn8BitsOnlyWhereAllRowsShowThem) {
  Sample exact(sized(70, 70, fp32));
  Sample narrow(exact.problem);
  for (const Role role : {Role::q, Role::k})
    narrow.change(role, [](const Dims&, double x) { return round_to(DType::e4m3, x); });
  narrow.run();
  exact.run();
  exact.inputs[Role::lse] = {};
  exact.change(Role::out,
               [&](const Dims& at, double x) { return at[kRow] == 9 ? narrow.inputs[Role::out].at(at) : x; });
  expect(exact, "none");
  exact.inputs[Role::out] = narrow.inputs[Role::out];
  expect(exact, "inputs-in-8-bits", "Q and K are rounded to fp8");
}

TEST_P(Diagnose, GivesNoCauseForRoundingErrorsThatAddUp) {
  Sample sample(sized(200, 600, [](Problem& p) { p.backward = true; }));
  for (const Role role : {Role::q, Role::k, Role::v, Role::dout}) {
    const Distribution values{.seed = static_cast<uint64_t>(role), .row_period = 3};
    sample.change(role, [&](const Dims& at, double) { return values.at(at); });
  }
  sample.run();
  ASSERT_GT(sample.excess(), 1);
  expect(sample, "none");
}

TEST_P(Diagnose, GivesNoCauseForAFaultThatItDoesNotKnow) {
  const Problem problem = sized(128, 1024, [](Problem& p) { p.batch = 1; });
  const std::function<double(const Dims&, double)> faults[] = {
      [](const Dims& at, double x) { return x + Distribution{}.at(at) / 20; },
      [](const Dims& at, double x) { return at == Dims{0, 1, 77, 5} ? x + 0.003 : x; },
      [](const Dims& at, double x) { return at[kRow] == 9 ? x + Distribution{}.at(at) / 1000 : x; },
      [](const Dims& at, double x) { return x + Distribution{}.at({0, 0, 0, at[kColumn]}) / 2000; },
      [](const Dims&, double) { return 0.25; }};
  for (const auto& fault : faults) {
    Sample sample(problem);
    sample.run();
    sample.change(Role::out, fault);
    ASSERT_GT(sample.excess(), 1);
    expect(sample, "none");
  }
}

TEST_P(Diagnose, NamesNoCauseThatLeavesAnotherFault) {
  for (const char* defect : {"drop-tail", "q-scaled-16"}) {
    Sample sample(sized(70, 200, [](Problem& p) { p.scale = 1.3; }));
    sample.run(defect);
    sample.change(Role::lse, [](const Dims& at, double x) { return at == Dims{1, 1, 3, 0} ? x + 0.25 : x; });
    expect(sample, "none");
  }
}

TEST_P(Diagnose, StopsWhenTheWorkIsSpent) {
  Sample sample(sized(30, 97));
  sample.run("drop-tail");
  EXPECT_FALSE(sample.diagnose_on(*device, {.effort = 0}));
}

INSTANTIATE_TEST_SUITE_P(On, Diagnose, ::testing::Values("cpu", "cuda"), device_name);

}  // namespace
}  // namespace attn
