#include "kernels/cpu/job.hpp"

#include <future>
#include <thread>

namespace attn::kernels::cpu {
namespace {

Band band_of(Defect defect, const AttnCall& call) {
  Band band = Band::of(call);
  if (call.slot_lists != nullptr) band.left = band.right = call.slot_lists->size[3];
  if (defect == Defect::top_left) band.bottom_right = false;
  if (defect == Defect::causal_off_by_one && call.causal != 0) ++band.right;
  if (defect == Defect::window_off_by_one && call.window_left >= 0) --band.left;
  // An open right side reaches only past the real keys.
  if (defect == Defect::attend_padding && call.causal == 0 && call.window_right < 0) band.right += kTile;
  return band;
}

Dropout dropout_of(Defect defect, const AttnCall& call, int32_t pass) {
  const bool advanced = defect == Defect::dropout_backward_mask && pass == ATTN_BACKWARD;
  return {defect == Defect::dropout_rate ? 0.8 * call.dropout : call.dropout,
          defect == Defect::dropout_ignores_seed ? 0 : call.dropout_seed,
          advanced ? call.dropout_offset + 1 : call.dropout_offset};
}

double scale_of(Defect defect, const AttnCall& call) {
  if (defect == Defect::scale_half_percent) return call.scale * 1.005;
  if (defect == Defect::scale_one_percent) return call.scale * 1.01;
  return defect == Defect::scale_ignored ? 1 / std::sqrt(static_cast<double>(call.head_dim)) : call.scale;
}

}  // namespace

Job::Job(Defect planted, const AttnCall& arguments, int32_t pass)
    : defect(planted),
      call(arguments),
      q(call.q, defect),
      k(call.k, defect),
      v(call.v, defect),
      bias(has(Defect::bias_ignored) ? nullptr : call.bias, defect),
      out(call.out, defect),
      lse(call.lse, defect),
      dout(call.dout, defect),
      dq(call.dq, defect),
      dk(call.dk, defect),
      dv(call.dv, defect),
      k_codes(call.k, call.k_scales, call.k_global_scale, defect),
      v_codes(call.v, call.v_scales, call.v_global_scale, defect),
      slots(listed_slots(defect, call)),
      blocks(defect, call),
      band(band_of(defect, call)),
      dropout(dropout_of(defect, call, pass)),
      kept_scale(static_cast<float>(1 / (1 - call.dropout))) {}

Head Job::head(int64_t sequence, int64_t head) const {
  Head result{sequence, head};
  result.kv_head = has(Defect::head_modulo) ? head % call.kv_heads : head / (call.heads / call.kv_heads);
  result.queries = Packing::queries(call).extent(sequence);
  result.keys = Packing::keys(call).extent(sequence);
  if (call.slot_lists != nullptr) result.keys.length = std::ssize(slots[sequence]);
  const int64_t kv_len = result.keys.length;
  result.diagonal = band.diagonal(result.queries.length, kv_len);
  // The band must hold every listed slot.
  if (call.diagonal != nullptr && call.slot_lists == nullptr && !has(Defect::diagonal_ignored))
    result.diagonal = *call.diagonal;
  result.key_end = kv_len;
  if (has(Defect::drop_tail) && kv_len > kTile) result.key_end = kv_len / kTile * kTile;
  if (has(Defect::attend_padding)) result.key_end = padded(kv_len, kTile);

  const auto descale = [&](const AttnTensor* factors) {
    const RowIndex index{sequence, has(Defect::descale_head) ? 0 : result.kv_head, 0};
    return factors != nullptr ? Rows(factors, defect).get(index) : 1.F;
  };
  const bool swaps = has(Defect::cache_descales_swapped) && call.q_descale == nullptr;
  const float k_descale = descale(swaps ? call.v_descale : call.k_descale);
  result.scale = static_cast<float>(scale_of(defect, call) * descale(call.q_descale) * k_descale);
  result.v_descale = descale(swaps ? call.k_descale : call.v_descale);
  result.dropout_state = dropout.head_state(sequence, has(Defect::dropout_same_heads) ? 0 : head);
  return result;
}

RowIndex Job::key(const Head& head, int64_t key) const {
  if (call.slot_lists != nullptr) return place_of_slot(k, slots[head.sequence][key], head.kv_head);
  if (call.block_table == nullptr) return {head.keys.batch, head.kv_head, head.keys.begin + key};
  const int32_t* table = Packing::table(call.block_table) + head.keys.batch * call.block_table->size[3];
  const int64_t slot = key / k.size(2);
  int64_t page = has(Defect::pages_in_order) ? (table[0] + slot) % k.size(0) : table[slot];
  if (has(Defect::page_16)) page = static_cast<uint16_t>(page);
  return {page, head.kv_head, key % k.size(2)};
}

int64_t count_workers(Defect defect, const AttnCall& call) {
  // About a millisecond of multiply-adds, against some 50 microseconds to start a thread.
  constexpr double kWorthAThread = 8e6;
  static const int64_t cores = std::max(1U, std::thread::hardware_concurrency());
  const int64_t tasks = call.batch * call.heads * tiles_of(call.q_len, kTile);
  if (defect == Defect::thread_race) return std::clamp<int64_t>(tasks, 1, 2);
  const double work = static_cast<double>(tasks) * kTile * call.kv_len * (call.head_dim + call.v_dim);
  return std::max<int64_t>(1, std::min<double>(std::min(tasks, cores), work / kWorthAThread));
}

void run_workers(int64_t workers, const std::function<void(int64_t)>& work) {
  std::vector<std::future<void>> others;
  for (int64_t worker = 1; worker < workers; ++worker) {
    others.push_back(std::async(std::launch::async, std::cref(work), worker));
  }
  work(0);
  for (auto& other : others) other.get();
}

}  // namespace attn::kernels::cpu
