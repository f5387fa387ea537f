#pragma once

#include "plugin/attn_check.h"
#include "trial/trial.hpp"

namespace attn {

/// Limits that only --requires states. A size of 0 is no limit.
struct Limits {
  int64_t batch = 0, heads = 0, kv_heads = 0, group = 0, queries = 0, keys = 0, window = 0, page = 0;
  int64_t list_rows = 0, list_keys = 0;
  bool no_more_queries = false;  ///< Than keys.
  bool non_empty = false;
  bool positive_scale = false;
  bool finite = false;
  bool usual_logits = false;
  bool offsets_in_32_bits = false;
  bool one_descale = false;
  bool no_descales = false;
  bool head_slopes = false;
  bool same_dtype = false;
  bool no_spare_rows = false;
  bool read_only_cache = false;
};

/// What a kernel says that it takes, with the limits that the user added.
struct Abilities {
  std::string summary;
  uint32_t devices = 0;
  uint32_t dtypes = 0;
  uint64_t features = 0;
  uint64_t built_in = 0;  ///< Features that the user says are always on. The kernel is not told of them.
  uint64_t guessed =
      0;  ///< Features that a signature allows, and that the function may not be meant to have.
  uint64_t needs = 0;
  int64_t alignment = 0;
  int64_t length_multiple = 0;
  int64_t head_dim_multiple = 0;
  int64_t max_head_dim = 0;
  bool backward = false;
  bool is_function = false;  ///< A user's Python function, which declares only what its parameters name.
  bool is_ours = false;      ///< A shipped kernel, or one of PyTorch's. Nothing is built into it.
  Limits limits;
  std::vector<std::string> variants;

  bool has(uint64_t feature) const { return (features & feature) != 0; }
  bool requires_that(uint64_t need) const { return (needs & need) != 0; }
  bool takes(DType dtype) const { return (dtypes >> static_cast<int>(dtype) & 1U) != 0; }
  AxisOrder natural_order() const {
    return requires_that(ATTN_NEEDS_ROW_MAJOR_HEADS) ? kRowMajor : kHeadMajor;
  }
};

Abilities abilities_of(const AttnKernel& kernel);
/// The items of --requires, as its help lists them.
std::string requirement_names();
/// Adds one item of --requires. Throws InputError.
void add_requirement(Abilities& abilities, const std::string& item);

/// Lets more heads share each KV head, if there are too many of those.
void share_heads_within(const Limits& limits, Problem& problem);
/// Cuts the sizes down to the limits, turns on what the kernel needs, and gives V and the small tensors their
/// form. Call it before packing.
void keep_within(const Abilities& abilities, Problem& problem);

/// The feature bits that a problem calls for.
uint64_t features_of(const Problem& problem);
/// "causal", "window", ... for each bit that is an option of the problem.
std::vector<std::string> feature_names(uint64_t features);
/// The declared limit that the trial breaks, if any.
std::optional<std::string> broken_limit(const Abilities& abilities, const Trial& trial);

}  // namespace attn
