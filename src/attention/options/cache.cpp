// How a cache holds K and V: in one tensor, or in fp8 under a wider Q.
#include "attention/option.hpp"
#include "core/reject.hpp"

namespace attn {
namespace {

/// The usual fp8 type, and the other.
template <size_t kPlace>
void quantise(Problem& p) {
  std::vector<DType> scaled;
  std::ranges::copy_if(operand_dtypes(), std::back_inserter(scaled), is_scaled);
  p.kv_dtype = scaled.at(kPlace);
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
};

const Option kKvDtype{
    .name = "kv_dtype",
    .members = {{ATTN_HELD(kv_dtype)}},
    .first_format = 2,
    .help = "K and V are in this fp8 type, with descale factors, under a wider Q",
    .placeholder = "DTYPE",
    .check =
        [](const Problem& p) {
          require(!p.kv_dtype || is_scaled(*p.kv_dtype), "a quantised cache must be in an fp8 type");
        },
    .applies = [](const Problem& p) { return p.kv_dtype && !is_scaled(p.dtype); },
    .feature = ATTN_KV_DTYPE,
    .usual = quantise<0>,
    .chance = 5,
    .edges = {[](Problem& p, Recipe&, Random&) { quantise<1>(p); }},
    .noun = "fp8 cache",
    .trait = "kv-dtype",
    .words = "an fp8 cache",
    .describe =
        [](const Problem& p) {
          return kKvDtype.is_on(p) ? fmt::format("K and V in {}", name_of(p.dtype_of(Role::k))) : "";
        },
};

}  // namespace attn
