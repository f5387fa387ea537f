#pragma once

#include <array>
#include <cstddef>

namespace attn {

/// The kinds of instruction at which a warp can be held up.
enum class HoldPoint {
  block_entry,
  barrier,
  mbarrier_arrive,
  mbarrier_wait,
  copy,
  landing,  ///< No warp sleeps. The data of its cp.async are held back until a wait covers them.
  copy_wait,
  bulk_copy,
  product_start,
  product_wait,
  cluster_arrive,
  cluster_wait,
  store,
  atomic,
};

struct HoldPointWords {
  const char* name;    ///< In case files.
  const char* phrase;  ///< Ends "a warp is held ...", or "a copy lands ...".
};
inline constexpr std::array<HoldPointWords, static_cast<size_t>(HoldPoint::atomic) + 1> kHoldPoints{{
    {"block-entry", "at the start of its block"},
    {"barrier", "after the barrier"},
    {"mbarrier-arrive", "before the mbarrier arrival"},
    {"mbarrier-wait", "after the mbarrier wait"},
    {"copy", "before the cp.async"},
    {"landing", "as late as its wait allows"},
    {"copy-wait", "at the cp.async wait"},
    {"bulk-copy", "before the bulk copy"},
    {"product-start", "at the wgmma fence"},
    {"product-wait", "at the wgmma wait"},
    {"cluster-arrive", "at the cluster barrier's arrival"},
    {"cluster-wait", "at the cluster barrier's wait"},
    {"store", "before the store"},
    {"atomic", "before the atomic"},
}};

constexpr const HoldPointWords& words_of(HoldPoint point) {
  return kHoldPoints.at(static_cast<size_t>(point));
}

}  // namespace attn
