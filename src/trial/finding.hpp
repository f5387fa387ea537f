#pragma once

#include <optional>
#include <string>
#include <vector>

#include "attention/cause.hpp"
#include "attention/tensors.hpp"

namespace attn {

/// Spelled in reports with hyphens: `non-finite-input`.
enum class Code {
  non_finite_input,
  non_finite_output,
  mismatch,
  wrong_mask,
  out_of_bounds,
  misaligned,
  index_overflow,
  unwritten_output,
  stale_read,
  input_modified,
  invalid_output,
  layout_dependent,
  race,
  unrepeatable,
  stream_order,
  history_dependent,
  bad_dropout,
  launch_failed,
  hang,
  crash,
  exception,
  nan_swallowed,
  refused,
  barrier_error,
  program_failed,
  // Warnings from here on.
  suspect,
  low_precision,
  nondeterministic,
  batch_variant,
  query_variant,
  masked_nan,
  missing_gradient,
  inputs_differ,
  leak,
  scaled_overflow,
};
inline constexpr int kCodeCount = static_cast<int>(Code::scaled_overflow) + 1;

constexpr bool is_error(Code code) { return code < Code::suspect; }
std::string_view name_of(Code code);
std::optional<Code> parse_code(std::string_view name);

/// Who would meet a fault: a model's everyday call, real use at times, or no known model.
enum class Reach { ordinary, edge, extreme };
constexpr const char* name_of(Reach reach) {
  return std::array{"ordinary", "edge", "extreme"}.at(static_cast<size_t>(reach));
}

/// How large and how wide a wrong result is.
struct Size {
  double error = 0;      ///< The root mean square, over the finite elements.
  double relative = 0;   ///< The same, over that of the right values.
  int64_t elements = 0;  ///< Those beyond their allowance, or not finite.
  double share = 0;      ///< The same, over all that were compared.
  int64_t keys = 0;      ///< Of a mask that was read out: the most wrong keys in one row.

  bool operator==(const Size&) const = default;
};

/// The largest error over allowance in each cell: one line for each head shown, one cell for each block of
/// rows.
struct HeatMap {
  std::vector<std::string> labels;  ///< "batch 0, head 3"
  int64_t rows_per_cell = 1;
  int64_t rows = 0;
  std::vector<std::vector<float>> ratios;  ///< Inf stands for a non-finite result.
};

/// A corner of one head's mask. One string for each query, with '1' for a key that it sees.
struct MaskPicture {
  std::string label;
  int64_t first_row = 0;
  int64_t first_key = 0;
  std::vector<std::string> expected;
  std::vector<std::string> recovered;
};

/// One line of evidence under a finding's headline, such as {"worst", "out[...] = 0.03, expected -0.01"}.
struct Note {
  std::string label;
  std::string text;
};

/// The place of a captured call in its program.
struct Where {
  std::string module;              ///< Its path in the model, if it ran in one.
  std::optional<int64_t> step;     ///< Of the optimizer, from 0.
  std::vector<std::string> stack;  ///< The user's Python frames, innermost last.
  std::optional<int64_t> replay;   ///< Of the CUDA graph that holds it, from 1.
};

/// One layer of a captured program over time.
struct Peaks {
  std::string module;
  std::vector<int64_t> steps;
  std::array<std::vector<float>, 3>
      largest;  ///< |q|, |k| and |v|: at each step, and since the one before it.
};

/// Begins the key of a fault that is the same one in whichever tensor it shows.
inline constexpr const char* kAnyTensor = "any:";

/// The key of a `bad-dropout` whose mask differs between two calls with one seed.
inline constexpr const char* kUnrepeatableDropout = "repeat";

struct Finding {
  Code code = Code::mismatch;
  std::string message;  ///< A headline that stands alone.
  std::string tensor;
  std::optional<Dims> index;
  std::optional<Cause> fit;  ///< What `cause` says in words.
  std::string cause;
  /// What tells this fault from others with its code and tensor, free of seeds, addresses and sizes.
  std::string key;
  std::vector<Note> notes;
  std::string probe;
  std::optional<int64_t> call;  ///< `capture`: the number of the forward call.
  std::optional<int64_t> rank;
  std::optional<Where> where;
  std::vector<Peaks> history;          ///< Of each layer, up to the call.
  std::optional<int64_t> case_number;  ///< The first case or seed that showed it.
  std::optional<Pass> pass;
  std::optional<Size> size;
  /// The names of the traits that it needs. Absent where a command does not look for them.
  std::optional<std::vector<std::string>> trigger;
  std::string trial;  ///< As JSON: the trial on which `size` was measured, if its inputs have a recipe.
  Reach reach = Reach::ordinary;
  bool loud = false;     ///< The caller hears of it: the call faults, hangs or raises.
  bool lenient = false;  ///< A warning, although its code is that of an error.
  int64_t occurrences = 1;
  std::string case_file;
  std::string script;  ///< The path of a standalone Python script that shows the fault.
  std::string replay;  ///< A shell command line.
  std::optional<HeatMap> heat_map;
  std::optional<MaskPicture> mask;
  bool accepted = false;  ///< The baseline lists it.

  bool is_error() const { return attn::is_error(code) && !lenient; }
  /// One cause is one finding, in whichever tensor it shows.
  void name_cause(Cause fitted, std::string text);
  /// Adds to the cause the flags with which the result would pass, if there are any.
  void advise(const std::string& flags);
  /// The same from run to run: made of code, tensor and key.
  std::string id() const;
};

}  // namespace attn
