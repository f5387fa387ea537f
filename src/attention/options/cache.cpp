// How a cache holds K and V: in one tensor, or in fewer bits than Q. And when it gets them.
#include <utility>

#include "attention/coding.hpp"
#include "attention/option.hpp"
#include "core/reject.hpp"
#include "core/text.hpp"

namespace attn {
namespace {

/// The usual fp8 type, and the other.
template <size_t kPlace>
void quantise(Problem& p) {
  std::vector<DType> scaled;
  std::ranges::copy_if(operand_dtypes(), std::back_inserter(scaled), is_scaled);
  p.kv_dtype = name_of(scaled.at(kPlace));
  p.backward = false;
}

}  // namespace

const Option kLatent{
    .name = "latent",
    .spellings = "kv_lora_rank head_dim_v d_v",
    .members = {{ATTN_HELD_AND_PASSED(latent)}},
    .first_format = 2,
    .help = "V is the first N columns of K, as in multi-head latent attention",
    .placeholder = "N",
    .check =
        [](const Problem& p) {
          require(p.latent >= 0 && p.latent <= kMaxHeadDim, "a latent V has up to {} columns, but has {}",
                  kMaxHeadDim, p.latent);
        },
    .feature = ATTN_LATENT,
    // A kernel that takes V by itself can be given a view.
    .calls_for_feature = [](const Problem&) { return false; },
    .usual =
        [](Problem& p) { p.latent = p.v_dim = p.v_dim < p.head_dim ? p.v_dim : ceil_div(p.head_dim, 2); },
    .noun = "latent V",
    .trait = "latent",
    .words = "a V that is the first columns of K",
    .describe = [](const Problem& p) -> std::string { return p.latent > 0 ? "latent" : ""; },
    .misreadings = {{"latent-gradient-lost", "whose cache gets the gradient of K alone, and not that of V",
                     [](Problem& p, Edit&) {
                       return p.has_joint_gradient() && std::exchange(p.joint_gradient, false);
                     }}},
};

const Option kKvDtype{
    .name = "kv_dtype",
    .members = {{ATTN_HELD_AND_PASSED(kv_dtype)}},
    .first_format = 2,
    .help =
        "K and V are fp8, e5m2, int8, mxfp8, mxfp4 or nvfp4 under a wider Q. Each scale of the first three "
        "is for a tensor, head or token, or N columns, as in int8:token",
    .placeholder = "TYPE[:SCOPE]",
    .prepare =
        [](Given& given) {
          given.text = lower_case(given.text);
          if (!given.text.empty() && given.text != "none") given.text = cache_format_named(given.text);
        },
    .check =
        [](const Problem& p) {
          require(p.kv_dtype.empty() || p.kv_dtype == cache_format_named(p.kv_dtype),
                  "unknown cache format '{:.40}'", p.kv_dtype);
        },
    .applies = [](const Problem& p) { return !p.kv_dtype.empty() && !is_scaled(p.dtype); },
    .feature = ATTN_KV_DTYPE,
    .usual = quantise<0>,
    .chance = 5,
    .edges = {[](Problem& p, Recipe&, Random&) { quantise<1>(p); }},
    .noun = "quantised cache",
    .trait = "kv-dtype",
    .words = "a quantised cache",
    .describe =
        [](const Problem& p) { return kKvDtype.is_on(p) ? fmt::format("K and V in {}", p.kv_dtype) : ""; },
};

const Option kAppend{
    .name = "append",
    .members = {{ATTN_HELD_AND_PASSED(append)}},
    .first_format = 2,
    .help = "The kernel gets each query's own K and V apart, and writes them to the cache",
    .feature = ATTN_APPEND,
    .need = ATTN_NEEDS_APPEND,
    .usual = [](Problem& p) { p.append = true, p.backward = false; },
    .chance = 40,
    .draw = [](Problem& p, Random&) { p.append = !p.backward && p.q_len <= p.kv_len; },
    .mixes = true,
    .noun = "appending",
    .trait = "append",
    .words = "new rows for the cache",
    .describe = [](const Problem& p) -> std::string { return p.append ? "appending" : ""; },
};

}  // namespace attn
