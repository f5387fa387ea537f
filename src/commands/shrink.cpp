#include "commands/shrink.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <set>

#include "core/stopwatch.hpp"
#include "core/text.hpp"

namespace attn {
namespace {

constexpr int64_t kStepsOfOne = 300;

/// One size of a problem, with those that must change along with it.
struct Dimension {
  int64_t (*get)(const Problem&);
  void (*set)(Problem&, int64_t);
  std::vector<int64_t> (*smaller)(int64_t);
};

std::vector<int64_t> fewer(int64_t count) { return {1, 2, 3, count / 4, count / 2, count - 1}; }

/// Lengths that keep the tail, and those just around a tile's edge.
std::vector<int64_t> shorter(int64_t length) {
  std::vector<int64_t> lengths{1, 2, 8, length / 2, length - 1};
  for (const int64_t tile : {16, 64, 128, 256}) {
    lengths.insert(lengths.end(), {tile, tile + 1, length % tile, length % tile + tile});
  }
  // Kernels also change their method at larger powers of two.
  for (int64_t limit = 512; limit < length; limit *= 2) lengths.push_back(limit + 1);
  return lengths;
}

std::vector<int64_t> narrower(int64_t /*size*/) { return {8, 16, 32, 64, 128}; }

void set_kv_heads(Problem& p, int64_t count) {
  p.heads = count * p.group_size();
  p.kv_heads = count;
}

const std::array kDimensions{
    Dimension{[](const Problem& p) { return p.ragged() ? 0 : p.batch; },
              [](Problem& p, int64_t n) { p.batch = n; }, fewer},
    Dimension{[](const Problem& p) { return p.kv_heads; }, set_kv_heads, fewer},
    Dimension{[](const Problem& p) { return p.group_size(); },
              [](Problem& p, int64_t n) { p.heads = n * p.kv_heads; }, fewer},
    Dimension{[](const Problem& p) { return p.ragged() || p.q_len != p.kv_len ? 0 : p.q_len; },
              [](Problem& p, int64_t n) { p.q_len = p.kv_len = n; }, shorter},
    Dimension{[](const Problem& p) { return p.ragged() ? 0 : p.q_len; },
              [](Problem& p, int64_t n) { p.q_len = n; }, shorter},
    Dimension{[](const Problem& p) { return p.ragged() ? 0 : p.kv_len; },
              [](Problem& p, int64_t n) { p.kv_len = n; }, shorter},
    Dimension{[](const Problem& p) { return p.head_dim == p.v_dim ? p.head_dim : 0; },
              [](Problem& p, int64_t n) { p.head_dim = p.v_dim = n; }, narrower},
};

Trial resized(Trial trial, const Dimension& dimension, int64_t size) {
  for (Trial& earlier : trial.earlier) {
    if (dimension.get(earlier.problem()) == dimension.get(trial.problem()))
      dimension.set(earlier.problem(), size);
  }
  dimension.set(trial.problem(), size);
  if (auto& nan = trial.subject.nan) {
    for (int axis = 0; axis < 4; ++axis) nan->index[axis] %= trial.problem().shape_of(nan->role)[axis];
  }
  return trial;
}

/// With one sequence less, or with one of them shorter.
std::vector<Problem> simpler_sequences(const Problem& problem) {
  std::vector<SequenceChoice> all;
  all.reserve(problem.batch);
  for (int64_t i = 0; i < problem.batch; ++i)
    all.push_back({i, problem.sequence(i).q_len, problem.sequence(i).kv_len});
  std::vector<Problem> problems;
  for (int64_t i = problem.batch - 1; i >= 0 && problem.batch > 1; --i) {
    std::vector<SequenceChoice> rest = all;
    rest.erase(rest.begin() + i);
    problems.push_back(with_sequences(problem, rest));
  }
  for (int64_t i = 0; i < problem.batch; ++i) {
    std::vector<SequenceChoice> halved = all;
    halved[i].kv_len -= halved[i].kv_len / 2;
    if (!problem.cu_seqlens_q.empty()) halved[i].q_len -= halved[i].q_len / 2;
    if (const Problem shorter = with_sequences(problem, halved); shorter != problem)
      problems.push_back(shorter);
  }
  return problems;
}

class Shrinker {
 public:
  Shrinker(Supervisor& supervisor, Failure& failure, double seconds, std::span<const int64_t> head_dims)
      : supervisor_(supervisor), failure_(failure), seconds_(seconds), head_dims_(head_dims) {}

  /// Leaves a quarter of the time for `explain`.
  void reduce() {
    for (bool progress = true; progress;) {
      progress = false;
      for (const Dimension& dimension : kDimensions) progress = reduce(dimension) || progress;
      while (problem().ragged() && failure_.trial.earlier.empty() && reduce_sequences()) progress = true;
      progress = progress || drop_an_option();
    }
  }

  void explain() {
    const Problem p = problem();
    for (const auto& [name, count] : {std::pair{"batch", p.batch}, {"heads", p.heads}}) {
      if (count == 1) failure_.irrelevant.emplace_back(name);
    }
    if (!p.ragged()) explain_count("batch entry", "batch entries", kDimensions[0]);
    explain_count("KV head", "KV heads", kDimensions[1]);
    if (!p.ragged()) {
      const size_t known = failure_.size_needs.size();
      explain_length("q-len", kDimensions[4]);
      if (failure_.size_needs.size() == known) explain_few_queries();
      explain_length("kv-len", kDimensions[5]);
      // Some kernels take only equal lengths.
      if (failure_.size_needs.size() == known && p.q_len == p.kv_len)
        explain_length("a length", kDimensions[3]);
    }
    // A slight excess comes and goes with the head size by chance.
    const bool is_slight =
        failure_.observation.diagnosed() && largest_typical(failure_.observation.figures) < 4;
    if (p.head_dim == p.v_dim && p.head_dim != 64 && may_use(64) && !is_slight &&
        passes(kDimensions[6], 64)) {
      failure_.size_needs.push_back(fmt::format("a head size such as {}, not 64", p.head_dim));
    }
    explain_dtype();
  }

 private:
  const Problem& problem() const { return failure_.trial.problem(); }
  bool may_use(int64_t head_dim) const {
    return head_dims_.empty() || std::ranges::count(head_dims_, head_dim) > 0;
  }
  bool has_time(double share) const {
    // Compiling is free, up to a point.
    const double compiling = std::min(supervisor_.compile_seconds() - compiled_before_, 2 * seconds_);
    return watch_.seconds() - compiling < share * seconds_;
  }

  /// A few wrong numbers fit many causes, and a mask of a few keys shows no shape.
  bool is_too_small(const Problem& smaller) const {
    constexpr int64_t kLeast = 8;
    const Code code = failure_.conclusion().code;
    if (code != Code::mismatch && code != Code::wrong_mask) return false;
    return smaller.kv_len < std::min(problem().kv_len, kLeast) ||
           smaller.q_len < std::min(problem().q_len, kLeast);
  }

  /// The traits that named the failure must stay, and with them its name.
  bool holds(const Trial& trial) {
    if (!has_all(trial, failure_.needs) || !may_use(trial.problem().head_dim) ||
        is_too_small(trial.problem()) || !has_time(0.75) || !tried_.insert(to_json_text(trial)).second)
      return false;
    Failure candidate = failure_;
    if (attempt(supervisor_, candidate, trial) != Attempt::holds) return false;
    const bool same_code = candidate.conclusion().code == failure_.conclusion().code;
    const bool says_more = candidate.conclusion().code == Code::wrong_mask ||
                           (candidate.observation.diagnosed() && !failure_.observation.diagnosed());
    if (!same_code && !says_more) return false;
    // With one key, many faults show in the LSE alone, which tells a user less.
    if (candidate.symptom().tensor == "lse" && failure_.symptom().tensor != "lse") return false;
    failure_ = std::move(candidate);
    return true;
  }

  bool reduce(const Dimension& dimension) {
    const int64_t size = dimension.get(problem());
    const std::vector<int64_t> smaller = dimension.smaller(size);
    return std::ranges::any_of(std::set(smaller.begin(), smaller.end()), [&](int64_t candidate) {
      // Steps of one would take long from a large size, and gain little.
      return candidate > 0 && candidate < size && (candidate + 1 < size || size < kStepsOfOne) &&
             holds(resized(failure_.trial, dimension, candidate));
    });
  }

  /// What the first case needed, a smaller one may not: a window may have served only to cut a tile short.
  bool drop_an_option() {
    for (const Trait* trait : failure_.needs) {
      if (trait->kind != Trait::Kind::problem || !has_time(0.75)) continue;
      Failure candidate = failure_;
      std::erase(candidate.needs, trait);
      const Trial trial = trait->without(failure_.trial);
      if (attempt(supervisor_, candidate, trial) != Attempt::holds ||
          candidate.conclusion().code != failure_.conclusion().code || !has_all(trial, candidate.needs))
        continue;
      candidate.irrelevant.emplace_back(trait->name);
      failure_ = std::move(candidate);
      return true;
    }
    return false;
  }

  bool reduce_sequences() {
    return std::ranges::any_of(simpler_sequences(problem()), [&](const Problem& simpler) {
      Trial trial = failure_.trial;
      trial.problem() = simpler;
      return holds(trial);
    });
  }

  Attempt look_at(const Trial& trial) {
    Failure scratch = failure_;
    return has_time(1) ? attempt(supervisor_, scratch, trial) : Attempt::unclear;
  }
  /// Under several seeds, since a small case may fail only on some values.
  Attempt look_closely_at(Trial trial) {
    Attempt result = look_at(trial);
    for (int other = 0; other < 2 && result == Attempt::passes && !trial.subject.source; ++other) {
      ++trial.subject.recipe.seed;
      if (look_at(trial) == Attempt::holds) result = Attempt::holds;
    }
    return result;
  }
  bool passes(const Dimension& dimension, int64_t size) {
    return look_closely_at(resized(failure_.trial, dimension, size)) == Attempt::passes;
  }

  void explain_count(const char* one, const char* many, const Dimension& dimension) {
    const int64_t count = dimension.get(problem());
    if (count < 2 || count >= 65536 || !passes(dimension, count - 1)) return;
    failure_.size_needs.push_back(count == 2 ? fmt::format("more than one {}", one)
                                             : fmt::format("more than {} {}", with_commas(count - 1), many));
  }

  void explain_length(const char* name, const Dimension& dimension) {
    const int64_t length = dimension.get(problem());
    for (const int64_t tile : {64, 128}) {
      // Longer by whole tiles it still fails, so the tail is what counts.
      if (length % tile == 0 || !passes(dimension, round_up(length, tile))) continue;
      if (look_at(resized(failure_.trial, dimension, length + tile)) != Attempt::holds) break;
      return failure_.size_needs.push_back(fmt::format("{} not a multiple of {}", name, tile));
    }
    if (length <= 2) return;
    // Long lengths are not shrunk one by one.
    const int64_t lower =
        length < kStepsOfOne ? length - 1 : static_cast<int64_t>(std::bit_floor<uint64_t>(length - 1));
    for (const int64_t limit : std::set<int64_t, std::greater<>>{length - 1, lower}) {
      if (passes(dimension, limit))
        return failure_.size_needs.push_back(fmt::format("{} above {}", name, with_commas(limit)));
    }
  }

  /// Kernels have a path of their own for decoding.
  void explain_few_queries() {
    const int64_t count = problem().q_len;
    if (count > 0 && count <= 8 && passes(kDimensions[4], 128) && passes(kDimensions[4], 128 + count))
      failure_.size_needs.push_back(fmt::format("few queries, such as {}", count));
  }

  void explain_dtype() {
    bool tried = false;
    for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
      Trial trial = failure_.trial;
      if (dtype == problem().dtype) continue;
      if (problem().bias == problem().dtype) trial.problem().bias = dtype;
      trial.problem().dtype = dtype;
      for (Trial& earlier : trial.earlier) earlier.problem().dtype = dtype;
      const Attempt result = look_closely_at(trial);
      if (result == Attempt::passes)
        return failure_.size_needs.push_back(
            fmt::format("{}, not {}", name_of(problem().dtype), name_of(dtype)));
      tried = tried || result == Attempt::holds;
    }
    std::erase(failure_.irrelevant, "fp8");
    if (tried) failure_.irrelevant.insert(failure_.irrelevant.begin(), "dtype");
  }

  Supervisor& supervisor_;
  Failure& failure_;
  double seconds_;
  std::span<const int64_t> head_dims_;
  double compiled_before_ = supervisor_.compile_seconds();
  Stopwatch watch_;
  std::set<std::string> tried_;
};

}  // namespace

void shrink(Supervisor& supervisor, Failure& failure, double seconds, std::span<const int64_t> head_dims) {
  if (failure.settled) return;
  Shrinker shrinker(supervisor, failure, seconds, head_dims);
  shrinker.reduce();
  shrinker.explain();
}

}  // namespace attn
