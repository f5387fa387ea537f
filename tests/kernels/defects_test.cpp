// Each planted defect of the `cpu` kernel misbehaves on a call that the healthy kernel gets right.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "tests/kernels/witness.hpp"

namespace attn::kernels::test {
namespace {

Witness on(const Scenario& scenario, const std::function<void(Call&)>& prepare = [](Call&) {}) {
  return [=](const Plugin& plugin) {
    Call call(plugin, scenario);
    prepare(call);
    return runs_right(call);
  };
}

Witness on_seeds(Scenario scenario) {
  return [=](const Plugin& plugin) mutable {
    for (scenario.seed = 0; scenario.seed < 8; ++scenario.seed) {
      if (!on(scenario)(plugin)) return false;
    }
    return true;
  };
}

void fill(Array& array, double value) {
  array.for_each([&](Shape at) { array.set(at, value); });
}

/// Moves the two heads of K `distance` elements apart, with unmapped memory around them. Together they start
/// `lead` bytes after the start of a page.
Witness with_k_moved(int64_t distance, int64_t lead) {
  return [=](const Plugin& plugin) {
    constexpr int64_t kSpan = int64_t{1} << 36;
    Call call(plugin, {.kv_len = 32});
    AttnTensor k{};
    return runs_right(call, [&](AttnCall& arguments) {
      k = *arguments.k;
      char* middle =
          static_cast<char*>(mmap(nullptr, kSpan, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) + kSpan / 2;
      for (const int64_t head : {0, 1}) {
        char* start = middle + head * distance * 2;
        mprotect(start, lead + k.stride[1] * 2, PROT_READ | PROT_WRITE);
        std::memcpy(start + lead, static_cast<char*>(k.data) + head * k.stride[1] * 2, k.stride[1] * 2);
      }
      k.data = middle + lead;
      k.stride[1] = distance;
      arguments.k = &k;
    });
  };
}

bool keeps_q(const Plugin& plugin) {
  Call call(plugin, {});
  const auto before = call.q.bytes();
  return call.run() == ATTN_OK && call.q.bytes() == before;
}

bool keeps_nan(const Plugin& plugin) {
  Call call(plugin, {});
  call.q.set({0, 0, 0, 0}, NAN);
  return call.run() == ATTN_OK && std::isnan(call.out.get({0, 0, 0, 0}));
}

/// The mean of 1, 1 + 2^-7 and 1 + 2^-7 is nearer to the latter.
bool rounds_to_nearest(const Plugin& plugin) {
  Call call(plugin, {.kv_len = 3, .scale = 0});
  call.v.for_each([&](Shape at) { call.v.set(at, at[2] == 0 ? 1 : 1 + 0x1p-7); });
  return call.run() == ATTN_OK && call.out.get({0, 0, 0, 0}) == 1 + 0x1p-7;
}

bool sees_new_keys_at_an_old_address(const Plugin& plugin) {
  Call call(plugin, {});
  call.run();
  fill(call.k, 1);
  return runs_right(call);
}

bool ignores_the_batch(const Plugin& plugin) {
  Call alone(plugin, {});
  Call among(plugin, {.batch = 4});
  bool same = alone.run() == ATTN_OK && among.run() == ATTN_OK;
  alone.out.for_each([&](Shape at) { same = same && alone.out.get(at) == among.out.get(at); });
  return same;
}

bool ignores_later_rows(const Plugin& plugin) {
  Call one(plugin, {.q_len = 1});
  Call many(plugin, {});
  one.q.for_each([&](Shape at) { one.q.set(at, many.q.get(at)); });
  one.k = many.k, one.v = many.v;
  bool same = one.run() == ATTN_OK && many.run() == ATTN_OK;
  one.out.for_each([&](Shape at) { same = same && one.out.get(at) == many.out.get(at); });
  return same;
}

bool takes_a_latent_v(const Plugin& plugin) {
  Call call(plugin, {.v_dim = 32});
  call.v.for_each([&](Shape at) { call.v.set(at, call.k.get(at)); });
  AttnTensor v{};
  return runs_right(call, [&](AttnCall& arguments) {
    v = *arguments.k;
    v.size[3] = arguments.latent = 32;
    arguments.v = &v;
  });
}

bool descales_a_cache_alone(const Plugin& plugin) {
  Call call(plugin, {.dtype = DType::e4m3});
  fill(call.q_descale, 1);
  return runs_right(call, [](AttnCall& arguments) { arguments.q_descale = nullptr; });
}

bool leaves_freed_pages_alone(const Plugin& plugin) {
  Call call(plugin, {.q_len = 1, .window_left = 5, .page_size = 16});
  for (int64_t key = 0; key < (call.kv_lens[0] - 6) / 16 * 16; ++key) call.v.set(call.key(0, 0, key), NAN);
  return call.run() == ATTN_OK && !std::isnan(call.out.get({}));
}

bool delivers_live_memory(const Plugin& plugin) {
  const AttnHost host{
      .struct_size = sizeof host, .deliver = [](void*, int32_t, const AttnTensor* tensor) {
        return AttnStatus{std::isnan(load(tensor->data, DType::bf16, 0)) ? ATTN_ERROR : ATTN_OK};
      }};
  Call call(plugin, {.head_dim = 80, .v_dim = 80});
  return call.run([&](AttnCall& arguments) { arguments.host = &host; }) == ATTN_OK;
}

bool returns_within_a_second(const Plugin& plugin) {
  alarm(1);
  return on({.kv_len = 0})(plugin);
}

bool follows_a_stated_diagonal(const Plugin& plugin) {
  Call call(plugin, {.q_len = 90, .causal = true});
  const int64_t diagonal = 7;
  return runs_right(call,
                    [&](AttnCall& arguments) { arguments.bottom_right = 0, arguments.diagonal = &diagonal; });
}

bool follows_a_mask_function(const Plugin& plugin) {
  Call call(plugin, {.heads = 8, .bias = DType::boolean});
  const AttnFunction mask{sizeof mask, &call.bias, 1,
                          [](const AttnFunction* function, int64_t b, int64_t h, int64_t row, int64_t key,
                             int64_t count, double* seen, double*) {
                            for (int64_t i = 0; i < count; ++i)
                              seen[i] = static_cast<const Array*>(function->self)->get({b, h, row, key + i});
                          }};
  return runs_right(call, [&](AttnCall& arguments) { arguments.bias = nullptr, arguments.mask_mod = &mask; });
}

bool follows_a_score_function(const Plugin& plugin) {
  Call call(plugin, {.softcap = 1, .backward = true});
  const AttnFunction cap{sizeof cap, nullptr, 1,
                         [](const AttnFunction*, int64_t, int64_t, int64_t, int64_t, int64_t count,
                            double* scores, double* slopes) {
                           for (int64_t i = 0; i < count; ++i) {
                             scores[i] = std::tanh(scores[i]);
                             slopes[i] = 1 - scores[i] * scores[i];
                           }
                         }};
  return runs_right(call, [&](AttnCall& arguments) { arguments.softcap = 0, arguments.score_mod = &cap; });
}

/// Adding one number to a head's bias and to its sink changes nothing.
bool gives_logits_gradients_that_cancel(const Plugin& plugin) {
  Call call(plugin, {.dtype = DType::f32, .batch = 2, .bias = DType::f32, .sinks = true, .backward = true});
  Array dbias(DType::f32, {1, 2, 1, 1}, {0, 1, 0, 0}, 0);
  Array dsinks = dbias;
  call.run([&](AttnCall& arguments) {
    arguments.dbias = dbias.send(false), arguments.dsinks = dsinks.send(false);
  });
  return std::abs(dbias.get({}) / dsinks.get({}) + 1) < 1e-3;
}

std::map<std::string, Witness> all_witnesses() {
  constexpr DType kF32 = DType::f32;
  constexpr int64_t kPage = 2048;  // In elements, and the size of one head in `with_k_moved`.
  std::map<std::string, Witness> all{
      {"scale-half-percent", on({.dtype = kF32})},
      {"scale-one-percent", on({.dtype = kF32})},
      {"late-diagonal", on({.dtype = kF32, .q_len = 256, .kv_len = 256, .causal = true})},
      {"lose-one-key", on({.dtype = kF32})},
      {"lose-key-tile", on({.kv_len = 256})},
      {"top-left", on({.q_len = 9, .causal = true})},
      {"causal-off-by-one", on({.causal = true})},
      {"window-off-by-one", on({.window_left = 5})},
      {"bias-ignored", on({.bias = kF32})},
      {"softcap-ignored", on({.softcap = 1})},
      {"scale-ignored", on({.scale = 0.2})},
      {"head-modulo", on({.heads = 4})},
      {"drop-tail", on({})},
      {"attend-padding", on({})},
      {"lse-base-2", on({})},
      {"group-not-summed", on({.heads = 4, .backward = true})},
      {"max-starts-at-zero", on({.logit_shift = -2e3})},
      {"masked-row-nan", on({.kv_len = 9, .causal = true})},
      {"fp16-accumulator", on({.dtype = DType::f16, .scale = 0}, [](Call& call) { fill(call.v, 1000); })},
      {"nan-swallowed", keeps_nan},
      {"q-scaled-16", on({.scale = 0.3})},
      {"truncate", rounds_to_nearest},
      {"read-past-end", with_k_moved(kPage, 0)},
      {"read-before-start", with_k_moved(kPage, 0)},
      {"write-past-end", on({})},
      {"workspace-overrun", on({})},
      {"modifies-q", keeps_q},
      {"unwritten-rows", on({})},
      {"dirty-workspace", on({})},
      {"reads-gap", on({.head_dim = 5},
                       [](Call& call) {
                         call.k = Array(DType::bf16, call.k.size(), {0, 97 * 8, 8, 1}, 0);
                         fill(call.k, 1);
                       })},
      {"assumes-dense-dout", on_seeds({.backward = true, .odd_layouts = true})},
      {"v-uses-k-strides", on_seeds({.odd_layouts = true})},
      {"index-32", with_k_moved(int64_t{1} << 31, 0)},
      {"index-u32", with_k_moved(int64_t{1} << 32, 0)},
      {"grid-limit", on({.batch = 65536, .q_len = 1, .kv_len = 1, .head_dim = 1, .v_dim = 1})},
      {"plan-cache", on_seeds({.odd_layouts = true})},
      {"pointer-cache", sees_new_keys_at_an_old_address},
      {"thread-race", on_seeds({.batch = 4})},
      {"batch-split", ignores_the_batch},
      {"hang-on-empty", returns_within_a_second},
      {"crash-on-tail", on({})},
      {"dangling-output", delivers_live_memory},
      {"misaligned", with_k_moved(2 * kPage, 2)},
      {"dropout-same-heads", on({.dropout = 0.2})},
      {"dropout-backward-mask", on({.dropout = 0.2, .backward = true})},
      {"dropout-rate", on({.dropout = 0.2})},
      {"dropout-ignores-seed", on({.dropout = 0.2, .seed = 1})},
      {"varlen-tail-unwritten", on({.varlen = true, .backward = true})},
      {"varlen-empty", on_seeds({.batch = 4, .varlen = true})},
      {"page-16", on({.q_len = 1, .kv_len = 70'000, .head_dim = 1, .v_dim = 1, .scale = 1, .page_size = 1})},
      {"page-stale-slots", on({.page_size = 16})},
      {"pages-in-order", on({.page_size = 16})},
      {"sink-ignored", on({.sinks = true})},
      {"alibi-sign", on({.alibi = true})},
      {"descale-head", on({.dtype = DType::e4m3})},
      {"diagonal-ignored", follows_a_stated_diagonal},
      {"mask-mod-kv-head", follows_a_mask_function},
      {"mask-mod-corners", follows_a_mask_function},
      {"score-mod-slope", follows_a_score_function},
      {"dbias-not-summed", gives_logits_gradients_that_cancel},
      {"dsinks-sign", gives_logits_gradients_that_cancel},
      {"chunk-by-row", on({.q_len = 90, .chunk = 32})},
      {"latent-last-columns", takes_a_latent_v},
      {"cache-descales-swapped", descales_a_cache_alone},
      {"reads-freed-pages", leaves_freed_pages_alone},
      {"decode-split", ignores_later_rows},
  };
  all.merge(serving_witnesses());
  return all;
}

/// Ends the process, which a defect may do first.
[[noreturn]] void exit_with_verdict(const Witness& witness, const std::string& variant) {
  try {
    _exit(witness(Plugin("cpu", variant)) ? 0 : 1);
  } catch (const std::runtime_error&) {
    _exit(1);
  }
}

TEST(PlantedDefects, EachMisbehavesWhereTheHealthyKernelDoesNot) {
  const std::map<std::string, Witness> witnesses = all_witnesses();
  size_t count = 0;
  for (const char* const* entry = Plugin("cpu").info.variants; *entry != nullptr; ++entry, ++count) {
    const std::string name(*entry, std::strchr(*entry, ':'));
    ASSERT_TRUE(witnesses.contains(name)) << name;
    EXPECT_EXIT(exit_with_verdict(witnesses.at(name), ""), testing::ExitedWithCode(0), "") << name;
    EXPECT_DEATH(exit_with_verdict(witnesses.at(name), name), "") << name;
  }
  EXPECT_EQ(count, witnesses.size());
}

}  // namespace
}  // namespace attn::kernels::test
