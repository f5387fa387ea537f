// Divides a call's heads into batches, and runs the screen's kernels on each.

#include <algorithm>

#include "screen/launches.cuh"

namespace attn::screening {
namespace {

/// For the tiles of one batch, unless a single head needs more.
constexpr int64_t kTileMemory = 200 << 20;
/// Where more than one row in so many is in doubt, the reference is the quicker way.
constexpr int kRowsPerDoubt = 8;

struct Batch {
  int first_head = 0;
  int tiles[2] = {};
  std::vector<Work> work[2];
};

struct Schedule {
  std::vector<Head> heads;
  std::vector<Batch> batches;
};

bool is_needed(const Call& call, int keys, int part, int form) {
  return call.backward || (part == kMain ? form == kValues : keys == 1);
}

/// Head by head, so that its tiles stay in the L2 cache. The last blocks are sorted, longest first, so that
/// all processors end together.
void order_work(const Call& call, const std::vector<Head>& heads, int keys, int processors,
                std::vector<Work>& work) {
  const auto length = [&](const Work& block) {
    const Sequence& s = call.sequences[heads[block.head].sequence];
    Unit unit{};
    unit.band = call.band.of(s.q_len, s.kv_len);
    return unit.met_by(call, keys == 1, {block.first_row, block.first_row + kBlockRows}).size();
  };
  std::ranges::stable_sort(work.end() - std::min<int64_t>(std::ssize(work), 2 * processors), work.end(),
                           std::greater<>(), length);
}

Schedule make_schedule(const Call& call, int width, int processors) {
  const int forms[] = {call.backward ? 2 * kForms : 1, call.backward ? 2 * kForms : 1 + kForms};
  Schedule schedule;
  for (int sequence = 0; sequence < call.batch; ++sequence) {
    const Sequence& s = call.sequences[sequence];
    const int64_t rows[] = {round_up(s.q_len * call.group, kBlockRows), round_up(s.kv_len, kBlockRows)};
    for (int kv_head = 0; kv_head < call.kv_heads && rows[0] + rows[1] > 0; ++kv_head) {
      const auto fits = [&](const Batch& batch) {
        const int64_t tiles =
            (batch.tiles[0] + rows[0] / kTile) * forms[0] + (batch.tiles[1] + rows[1] / kTile) * forms[1];
        return tiles * tile_bytes(width) <= kTileMemory;
      };
      const auto head = static_cast<int>(schedule.heads.size());
      if (schedule.batches.empty() || !fits(schedule.batches.back())) schedule.batches.push_back({head});
      Batch& batch = schedule.batches.back();
      schedule.heads.push_back({sequence, kv_head, {batch.tiles[0], batch.tiles[1]}});
      for (const int keys : {0, 1}) {
        batch.tiles[keys] += static_cast<int>(rows[keys] / kTile);
        // Under a causal mask the last queries and the first keys have the most work.
        for (int64_t row = 0; row < rows[keys]; row += kBlockRows)
          batch.work[keys].push_back({head, static_cast<int>(keys == 1 ? row : rows[0] - kBlockRows - row)});
      }
    }
  }
  for (Batch& batch : schedule.batches) {
    for (const int keys : {0, 1}) order_work(call, schedule.heads, keys, processors, batch.work[keys]);
  }
  return schedule;
}

/// Small arrays that go to the GPU in one copy.
class Tables {
 public:
  /// Returns the place of the items; without any, of so many zeros.
  template <class T>
  size_t add(const T* items, int64_t count) {
    const size_t place = bytes_.size();
    bytes_.resize(place + round_up(count * sizeof(T), 16));
    if (items != nullptr)
      std::copy_n(reinterpret_cast<const std::byte*>(items), count * sizeof(T), bytes_.data() + place);
    return place;
  }
  template <class T>
  size_t add_zeros(int64_t count) {
    return add(static_cast<const T*>(nullptr), count);
  }
  void upload(Device& device) {
    memory_ = device.allocate(std::ssize(bytes_));
    device.upload(memory_.get(), bytes_.data(), std::ssize(bytes_));
  }
  void download_from(Device& device, size_t place) {
    device.download(bytes_.data() + place, memory_.get() + place,
                    static_cast<int64_t>(bytes_.size() - place));
  }
  template <class T>
  T* on_device(size_t place) const {
    return reinterpret_cast<T*>(memory_.get() + place);
  }
  template <class T>
  const T* on_host(size_t place) const {
    return reinterpret_cast<const T*>(bytes_.data() + place);
  }

 private:
  std::vector<std::byte> bytes_;
  Buffer memory_;
};

/// Points the job and the call into `memory`. Returns the bytes that they take.
int64_t lay_out(std::byte* memory, const Batch& batch, const Card& card, Call& call, Job& job) {
  int64_t used = 0;
  const auto take = [&]<class T>(T*& array, int64_t count) {
    array = memory == nullptr ? nullptr : reinterpret_cast<T*>(memory + used);
    used += round_up(count * sizeof(T), 256);
  };
  for (int i = 0; i < 4 * kForms; ++i) {
    const int keys = i / kForms / 2, part = i / kForms % 2, form = i % kForms;
    if (is_needed(call, keys, part, form))
      take(job.tiles[keys][part][form], int64_t{batch.tiles[keys]} * tile_bytes(job.width));
  }
  const int queries = batch.tiles[0] * kTile;
  job.most_doubts = std::max(queries / kRowsPerDoubt, doubt_blocks(card));
  take(job.query_facts, queries);
  take(job.query_notes, queries);
  take(job.doubts, job.most_doubts);
  for (reference::Result* result : {&call.out, &call.lse}) {
    const int count = doubt_blocks(card) * (result == &call.out ? kWidest : 1);
    take(result->value, count);
    take(result->typical, count);
    take(result->worst, count);
  }
  return used;
}

Comparison comparison_of(const Totals& totals, int64_t elements) {
  // In fp32, the order in which the blocks added them up does not show.
  const auto settled = [](double sum) { return static_cast<float>(sum); };
  return {.checked = elements,
          .typical = {bits_as<float>(totals.typical)},
          .worst = {bits_as<float>(totals.worst)},
          .expected_squares = settled(totals.expected_squares),
          .allowance_squares = settled(totals.allowance_squares),
          .error_dot_expected = settled(totals.error_dot_expected)};
}

}  // namespace

Screening screen_on_cuda(Device& device, Call call, const Tensors& results, TensorCores cores) {
  const gpu::InContext scope(gpu::primary_context(device.id().index));
  const auto attribute = [&](cudaDeviceAttr name) { return gpu::attribute(name, device.id().index); };
  Card card{static_cast<cudaStream_t>(device.stream()), attribute(cudaDevAttrMultiProcessorCount),
            attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
  if (cores == TensorCores::portable) card.shared_bytes = std::min(card.shared_bytes, 99 << 10);
  const bool is_hopper = attribute(cudaDevAttrComputeCapabilityMajor) == 9 && cores == TensorCores::best;
  const auto sweep = is_hopper ? sweep_with_warpgroups : sweep_with_warps;

  Job job{.width = std::max(call.head_dim, call.v_dim) <= kWidest / 2 ? kWidest / 2 : kWidest};
  for (size_t i = 0; i < kResults.size(); ++i) {
    if (call.backward || !is_gradient(kResults[i])) job.results[i] = results[kResults[i]];
  }
  const Schedule schedule = make_schedule(call, job.width, card.processors);
  const std::span sequences(call.sequences, call.batch);
  Tables tables;
  const size_t sequence_table = tables.add(call.sequences, call.batch);
  const size_t page_table = tables.add(call.block_table, call.batch * call.pages_per_sequence);
  const size_t heads = tables.add(schedule.heads.data(), std::ssize(schedule.heads));
  std::vector<size_t> work;
  int64_t bytes = 0;
  for (const Batch& batch : schedule.batches) {
    for (const std::vector<Work>& blocks : batch.work)
      work.push_back(tables.add(blocks.data(), std::ssize(blocks)));
    bytes = std::max(bytes, lay_out(nullptr, batch, card, call, job));
  }
  const size_t totals = tables.add_zeros<Totals>(kResults.size());
  const size_t head_facts = tables.add_zeros<HeadFacts>(std::ssize(schedule.heads));
  const size_t doubt_counts = tables.add_zeros<int>(std::ssize(schedule.batches));
  tables.upload(device);
  const Buffer memory = device.allocate(bytes);

  call.sequences = tables.on_device<Sequence>(sequence_table);
  call.block_table = tables.on_device<int32_t>(page_table);
  job.heads = tables.on_device<Head>(heads);
  job.head_facts = tables.on_device<HeadFacts>(head_facts);
  job.totals = tables.on_device<Totals>(totals);
  const std::span facts(tables.on_host<HeadFacts>(head_facts), schedule.heads.size());
  const auto is_doubtful = [](const HeadFacts& head) { return head.doubtful != 0; };
  size_t reached = schedule.heads.size();
  for (size_t i = 0; i < schedule.batches.size(); ++i) {
    // Gradients take long enough for a look at how the first batch fared.
    if (const int done = schedule.batches[i].first_head; i == 1 && call.backward) {
      tables.download_from(device, totals);
      if (std::ranges::count_if(facts, is_doubtful) * kHeadsPerDoubt > done) {
        reached = done;
        break;
      }
    }
    lay_out(memory.get(), schedule.batches[i], card, call, job);
    job.doubt_count = tables.on_device<int>(doubt_counts) + i;
    for (const int keys : {0, 1}) {
      job.work[keys] = tables.on_device<Work>(work[2 * i + keys]);
      job.blocks[keys] = static_cast<int>(schedule.batches[i].work[keys].size());
    }
    pack_tiles(call, job, card);
    sweep(Target::out, call, job, card);
    judge_doubts(call, job, card);
    if (job.results[1] || job.results[2]) sweep(Target::dq, call, job, card);
    if (job.results[2]) sweep(Target::dk, call, job, card);
    if (job.results[3]) sweep(Target::dv, call, job, card);
  }
  tables.download_from(device, totals);

  Screening screening;
  int64_t rows[2] = {};
  for (const Sequence& s : sequences) rows[0] += s.q_len * call.heads, rows[1] += s.kv_len * call.kv_heads;
  for (size_t i = 0; i < kResults.size(); ++i) {
    const int64_t elements = rows[has_key_rows(kResults[i]) ? 1 : 0] * job.results[i].size[kColumn];
    screening.results[kResults[i]] = comparison_of(tables.on_host<Totals>(totals)[i], elements);
  }
  for (size_t i = 0; i < schedule.heads.size(); ++i) {
    if (i >= reached || is_doubtful(facts[i]))
      screening.doubtful.push_back({schedule.heads[i].sequence, schedule.heads[i].kv_head});
  }
  for (size_t i = 0; i < schedule.batches.size(); ++i)
    screening.rows_in_fp64 += tables.on_host<int>(doubt_counts)[i];
  return screening;
}

}  // namespace attn::screening
