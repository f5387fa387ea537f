// Halves the blocks whose bounds leave room for a bad index, down to single pairs.
#include "attention/index_check.hpp"

#include <fmt/core.h>

#include <utility>

#include "attention/bounds.hpp"
#include "attention/compiler.hpp"
#include "attention/program.hpp"

namespace attn {
namespace {

/// About a second. An index that is still in doubt then is clamped wherever it is used.
constexpr int64_t kMostSteps = 1 << 24;

class Search {
 public:
  Search(const Problem& problem, const Program& program) : problem_(problem), band_(program.band) {}

  /// Only pairs at which `seen` is true count.
  std::optional<std::string> find(const Term& root, const Term& seen) {
    for (const Term& term : nodes_of(root)) {
      for (size_t axis = 0; term->table && axis < term->operands.size(); ++axis) {
        if (term->operands[axis]->follows_score) continue;
        if (auto error = find(term->operands[axis], term->table->shape[axis], seen)) return error;
      }
    }
    return std::nullopt;
  }

 private:
  std::optional<std::string> find(const Term& index, int64_t size, const Term& seen) {
    const Routine routine = compiler_.compile(index);
    const Routine mask = compiler_.compile(seen);
    const bool entries_differ = problem_.ragged() || routine.reads(Op::batch) || mask.reads(Op::batch);
    for (int64_t i = 0; i < (entries_differ ? problem_.batch : std::min<int64_t>(problem_.batch, 1)); ++i) {
      const Sequence s = problem_.sequence(i);
      const Surroundings around{compiler_.tables().data(), nullptr, i, band_.of(s.q_len, s.kv_len).diagonal};
      std::vector<Block> blocks;
      if (s.q_len * s.kv_len > 0) blocks.push_back({{0, problem_.heads}, {0, s.q_len}, {0, s.kv_len}});
      for (; !blocks.empty(); steps_ += routine.count + mask.count) {
        if (steps_ > kMostSteps) return std::nullopt;
        const Block block = blocks.back();
        blocks.pop_back();
        const Interval bounds = bounds_of(routine, around, block);
        const auto length = static_cast<double>(size);
        if ((bounds.low >= -length && bounds.high < length) || seen_in(mask, around, block) == Seen::none)
          continue;
        if (halve(block, blocks)) continue;
        return fmt::format(
            "index {:g} is out of range for a captured tensor's axis of size {}, at batch {}, head {}, row "
            "{}, key {}",
            bounds.low, size, i, block.heads.begin, block.rows.begin, block.keys.begin);
      }
    }
    return std::nullopt;
  }

  static bool halve(const Block& block, std::vector<Block>& blocks) {
    const auto longest = std::ranges::max(std::array{&Block::heads, &Block::rows, &Block::keys}, {},
                                          [&](Range Block::* axis) { return (block.*axis).size(); });
    const Range range = block.*longest;
    if (range.size() == 1) return false;
    const int64_t middle = range.begin + range.size() / 2;
    blocks.emplace_back(block).*longest = {middle, range.end};
    blocks.emplace_back(block).*longest = {range.begin, middle};
    return true;
  }

  const Problem& problem_;
  BandRule band_;
  Compiler compiler_;
  int64_t steps_ = 0;
};

}  // namespace

std::optional<std::string> index_error(const Problem& problem) {
  if (!problem.mask_mod && !problem.score_mod) return std::nullopt;
  Program program = lower(problem);
  Search search(problem, program);
  if (const auto error = search.find(program.score, program.seen())) return "score_mod: " + *error;
  const std::optional<Term> visible = std::exchange(program.visible, {});
  if (const auto error = visible ? search.find(*visible, program.seen()) : std::nullopt)
    return "mask_mod: " + *error;
  return std::nullopt;
}

}  // namespace attn
