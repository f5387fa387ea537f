#include "attention/slots.hpp"

#include <algorithm>
#include <map>

#include "attention/program.hpp"

namespace attn {
namespace {

/// One flag for each (batch, row).
std::vector<uint8_t> live_rows(const Problem& problem, Role role) {
  const Dims size = problem.shape_of(role);
  const bool of_keys = has_key_rows(role);
  std::vector<uint8_t> live(size[kBatch] * size[kRow]);
  const std::vector<int64_t> freed = freed_keys(problem);
  const auto mark = [&](int64_t batch, int64_t row, int64_t rows) {
    std::fill_n(live.begin() + batch * size[kRow] + row, rows, 1);
  };
  for (int64_t i = 0; i < problem.batch; ++i) {
    const Sequence s = problem.sequence(i);
    if (!of_keys) {
      mark(s.q_batch, s.q_begin, s.q_len);
    } else if (!problem.paged()) {
      mark(s.kv_batch, s.kv_begin, s.kv_len);
    } else {
      for (int64_t key = freed[i]; key < s.kv_len; key += problem.page_size) {
        const int64_t page = problem.block_table[i * problem.pages_per_sequence() + key / problem.page_size];
        mark(page, 0, std::min(problem.page_size, s.kv_len - key));
      }
    }
  }
  return live;
}

std::vector<RowBlock> blocks(const Problem& problem, Role role, bool wanted) {
  const Dims size = problem.shape_of(role);
  const bool by_sequence = has_query_rows(role) || has_key_rows(role);
  if (!problem.ragged() || !by_sequence) {
    return wanted ? std::vector<RowBlock>{{0, size[kBatch], 0, size[kRow]}} : std::vector<RowBlock>{};
  }
  const std::vector<uint8_t> live = live_rows(problem, role);
  std::vector<RowBlock> found;
  for (int64_t batch = 0; batch < size[kBatch]; ++batch) {
    const auto begin = live.begin() + batch * size[kRow];
    const auto end = begin + size[kRow];
    for (auto run = std::find(begin, end, wanted); run != end;) {
      const auto stop = std::find(run, end, !wanted);
      const RowBlock block{batch, 1, run - begin, stop - run};
      const bool continues = !found.empty() && block.rows == size[kRow] && found.back().rows == block.rows &&
                             found.back().batch + found.back().batches == batch;
      if (continues) {
        ++found.back().batches;
      } else {
        found.push_back(block);
      }
      run = std::find(stop, end, wanted);
    }
  }
  return found;
}

bool appends_to_shared_page(const Problem& problem) {
  if (!problem.paged()) return false;
  std::map<int32_t, int> users;
  std::vector<int32_t> written;
  for (int64_t i = 0; i < problem.batch; ++i) {
    const Sequence s = problem.sequence(i);
    for (int64_t slot = 0; slot * problem.page_size < s.kv_len; ++slot) {
      const int32_t page = problem.block_table[i * problem.pages_per_sequence() + slot];
      ++users[page];
      if (s.q_len > 0 && (slot + 1) * problem.page_size > s.kv_len - s.q_len) written.push_back(page);
    }
  }
  return std::ranges::any_of(written, [&](int32_t page) { return users[page] > 1; });
}

}  // namespace

std::vector<int64_t> freed_keys(const Problem& problem) {
  std::vector<int64_t> freed(problem.batch);
  if (!problem.paged() || problem.window_left < 0) return freed;
  const BandRule band = lower(problem).band;
  for (int64_t i = 0; i < problem.batch; ++i) {
    const Sequence s = problem.sequence(i);
    freed[i] = band.of(s.q_len, s.kv_len).keys_of({0, s.q_len}).begin / problem.page_size * problem.page_size;
  }
  return freed;
}

std::pair<int64_t, int64_t> place_of_key(const Problem& problem, int64_t sequence, int64_t key) {
  if (problem.paged()) {
    return {problem.block_table[sequence * problem.pages_per_sequence() + key / problem.page_size],
            key % problem.page_size};
  }
  const Sequence s = problem.sequence(sequence);
  return {s.kv_batch, s.kv_begin + key};
}

std::vector<NewRun> new_runs(const Problem& problem) {
  std::vector<NewRun> runs;
  for (int64_t i = 0; i < problem.batch; ++i) {
    const Sequence s = problem.sequence(i);
    for (int64_t row = 0; row < s.q_len; row += runs.back().given.rows) {
      const auto [batch, first] = place_of_key(problem, i, s.kv_len - s.q_len + row);
      const int64_t rows = std::min(s.q_len - row, problem.paged() ? problem.page_size - first : s.q_len);
      runs.push_back({{s.q_batch, 1, s.q_begin + row, rows}, {batch, 1, first, rows}});
    }
  }
  return runs;
}

std::optional<std::string> obstacle_to_appending(const Problem& problem) {
  if (!problem.cu_seqlens_k.empty()) return "packed keys are no cache";
  for (int64_t i = 0; i < (problem.ragged() ? problem.batch : 1); ++i) {
    if (const Sequence s = problem.sequence(i); s.q_len > s.kv_len) return "each query brings a key";
  }
  if (appends_to_shared_page(problem)) return "a page that is written belongs to one sequence";
  return std::nullopt;
}

bool is_appended(std::span<const NewRun> runs, const Dims& at) {
  return std::ranges::any_of(runs, [&](const NewRun& run) {
    return at[kBatch] == run.cached.batch && at[kRow] >= run.cached.row &&
           at[kRow] < run.cached.row + run.cached.rows;
  });
}

std::vector<RowBlock> live_blocks(const Problem& problem, Role role) { return blocks(problem, role, true); }
std::vector<RowBlock> unused_blocks(const Problem& problem, Role role) {
  return blocks(problem, role, false);
}

}  // namespace attn
