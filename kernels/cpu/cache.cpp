#include "kernels/cpu/cache.hpp"

#include <array>

#include "kernels/common/geometry.hpp"

namespace attn::kernels::cpu {
namespace {

bool holds(const Rows& tensor, int32_t dtype) { return static_cast<int32_t>(tensor.dtype()) == dtype; }
uint8_t byte_at(const Rows& tensor, RowIndex index, int64_t column) {
  return static_cast<uint8_t>(*tensor.address(index, column));
}

float fp4_value(unsigned code) {
  constexpr std::array kSizes{0.F, 0.5F, 1.F, 1.5F, 2.F, 3.F, 4.F, 6.F};
  return (code & 8U) != 0 ? -kSizes[code & 7U] : kSizes[code & 7U];
}

void append(Defect defect, const AttnCall& call, const AttnTensor* given, const AttnTensor* cached) {
  const Rows rows(given, Defect::none);
  const Rows cache(cached, Defect::none);
  const int32_t* slots = Packing::table(call.new_slots);
  for (int64_t token = 0; token < rows.size(0) * rows.size(2); ++token) {
    const int64_t slot = defect == Defect::append_padding ? std::max(slots[token], 0) : slots[token];
    for (int64_t head = 0; head < rows.size(1) && slot >= 0 && cache.size(0) * cache.size(2) > 0; ++head) {
      for (int64_t column = 0; column < rows.size(3); ++column) {
        std::memcpy(cache.address(place_of_slot(cache, slot, head), column),
                    rows.address(place_of_slot(rows, token, head), column), size_of(rows.dtype()));
      }
    }
  }
}

}  // namespace

void Codes::read_codes(RowIndex index, float* values) const {
  if (holds(codes_, ATTN_E2M1_PAIR)) {
    const int64_t low = defect_ == Defect::nibbles_swapped ? 1 : 0;
    for (int64_t pair = 0; pair < codes_.size(3); ++pair) {
      const unsigned byte = byte_at(codes_, index, pair);
      values[2 * pair + low] = fp4_value(byte & 15U);
      values[2 * pair + 1 - low] = fp4_value(byte >> 4);
    }
  } else if (holds(codes_, ATTN_I8)) {
    for (int64_t column = 0; column < codes_.size(3); ++column)
      values[column] = static_cast<int8_t>(byte_at(codes_, index, column));
  } else {
    codes_.read(index, values);
  }
}

float Codes::scale(RowIndex index, int64_t block) const {
  if (defect_ == Defect::first_block_scale) block = 0;
  if (!holds(scales_, ATTN_E8M0)) return scales_.get(index, block);
  const int exponent = byte_at(scales_, index, block);
  return exponent == 255 ? NAN : std::ldexp(1.F, exponent - 127);
}

void Codes::read(RowIndex index, float* values) const {
  read_codes(index, values);
  const int64_t columns = codes_.size(3) * (holds(codes_, ATTN_E2M1_PAIR) ? 2 : 1) / scales_.size(3);
  for (int64_t block = 0; block < scales_.size(3); ++block) {
    const float factor = scale(index, block) * global_scale_;
    for (int64_t column = block * columns; column < (block + 1) * columns; ++column) values[column] *= factor;
  }
}

void append_rows(Defect defect, const AttnCall& call) {
  append(defect, call, call.k_new, call.k);
  if (call.latent == 0 && defect != Defect::append_keys_only) append(defect, call, call.v_new, call.v);
}

}  // namespace attn::kernels::cpu
