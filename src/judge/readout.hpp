#pragma once

// Reads the attention weights out of a kernel that is a black box. With Q = 0 all visible keys weigh the
// same, and when V marks one key in each column, a row of the output shows which of those keys it used.

#include "stage/caller.hpp"

namespace attn {

/// A score function can leave a key too little weight to tell whether it is seen.
enum class Sight : uint8_t { hidden, seen, faint };

struct Weights {
  Dims size{};                 ///< (batch, heads, q_len, kv_len). Rows and keys count within their sequence.
  std::vector<float> values;   ///< Each weight, times 1 + the number of the KV head that it came from.
  std::vector<Sight> visible;  ///< By the problem's own mask.
  /// Weights on keys of another sequence, or of none. Their keys count from the start of V.
  std::vector<Dims> foreign;

  int64_t at(const Dims& index) const {
    return ((index[0] * size[1] + index[1]) * size[2] + index[2]) * size[3] + index[3];
  }
};

/// Why the weights of this trial cannot be read, if they cannot.
std::optional<std::string> obstacle_to_reading(const Trial& trial, const Tensors& staged);

/// Calls the kernel once for each v_dim keys, or `most_calls` times, and restores the staged inputs. Returns
/// nothing if a call does not go through or gives a value that is not finite.
std::optional<Weights> read_weights(Device& device, Caller& caller, const Trial& trial, const Tensors& staged,
                                    int64_t most_calls = std::numeric_limits<int64_t>::max());

/// Takes out the weights that are negligible beside the largest of their row.
void drop_faint_weights(Weights& weights);
/// Compares the keys and KV heads that the kernel used with those of the problem.
std::optional<Finding> judge_mask(const Problem& problem, const Weights& weights);
/// Whether attention with just those keys and KV heads gives the `out` among the tensors.
bool mask_reproduces(Device& device, Problem problem, Tensors tensors, const Weights& weights);

/// Checks the rate of a dropout mask, and that heads, batch entries and rows do not share it.
std::optional<Finding> judge_dropout(const Problem& problem, const Weights& weights);
/// Given the same keys read twice with one seed, and once with another.
std::optional<Finding> judge_dropout_seeds(const Problem& problem, const Weights& first, const Weights& again,
                                           const Weights& reseeded);

}  // namespace attn
