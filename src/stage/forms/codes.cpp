// Takes K and V apart into codes and scales. The stage has rounded each element to such a product.
#include "attention/coding.hpp"
#include "stage/forms/forms.hpp"

namespace attn {
namespace {

using Codes = Coding::Codes;
using Scope = Coding::Scope;

/// Bytes whose meaning no DType has. Copies between views of one dtype keep the bits.
constexpr DType kBytes = DType::boolean;

struct Side {
  Role role;
  const char* name;
  const char* scales_name;
  const AttnTensor* AttnCall::* codes;
  const AttnTensor* AttnCall::* scales;
  double AttnCall::* global;
  double global_scale;  ///< Where the format has one.
};
constexpr Side kSides[] = {
    {Role::k, "k", "k_scales", &AttnCall::k, &AttnCall::k_scales, &AttnCall::k_global_scale, 0.25},
    {Role::v, "v", "v_scales", &AttnCall::v, &AttnCall::v_scales, &AttnCall::v_global_scale, 0.5}};

struct Coded {
  TensorView codes, scales;
  double global_scale;
};

int64_t codes_per_byte(const Coding& coding) { return coding.codes == Codes::e2m1 ? 2 : 1; }
int64_t blocks_in(const Coding& coding, int64_t columns) {
  return coding.scope == Scope::block ? columns / coding.block : 1;
}

TensorView add_codes(Forms::Maker& maker, const Coding& coding, const Side& side, const TensorView& values) {
  const int64_t columns = values.size[kColumn];
  const int64_t per_byte = codes_per_byte(coding);
  const int64_t block = columns / blocks_in(coding, columns);
  Dims size = values.size;
  size[kColumn] /= per_byte;
  std::vector<uint8_t> bytes(count_of(size));
  parallel_for(values.count() / columns, [&](int64_t row) {
    double scale = 0;
    for (Dims at = unflatten(row * columns, values.size); at[kColumn] < columns; ++at[kColumn]) {
      if (at[kColumn] % block == 0) scale = coding.scale_at(side.role, at);
      bytes[(row * columns + at[kColumn]) / per_byte] |= coding.code_of(values.at(at), scale)
                                                         << at[kColumn] % per_byte * 4;
    }
  });
  const TensorView codes = maker.add(side.name, side.role, kBytes, size, side.role);
  maker.device.copy_from_host(codes, TensorView::dense(bytes.data(), kBytes, size));
  return codes;
}

/// That of a token or block whose slot holds NaN is NaN too.
TensorView add_scales(Forms::Maker& maker, const Coding& coding, const Side& side, const TensorView& values,
                      double global_scale) {
  const Dims whole{values.size[kBatch], values.size[kHead], values.size[kRow],
                   blocks_in(coding, values.size[kColumn])};
  const bool is_fine = coding.scope >= Scope::token;
  const Dims size = is_fine ? whole : Dims{1, coding.scope == Scope::head ? whole[kHead] : 1, 1, 1};
  const DType dtype = coding.powers_of_two ? kBytes : coding.narrow_scales.value_or(DType::f32);
  std::vector<uint8_t> bytes(count_of(size) * size_of(dtype));
  for (int64_t i = 0; i < count_of(size); ++i) {
    Dims at = unflatten(i, size);
    at[kColumn] *= coding.block;
    const float scale = is_fine && std::isnan(values.at(at))
                            ? NAN
                            : static_cast<float>(coding.scale_at(side.role, at) / global_scale);
    if (coding.powers_of_two) {
      bytes[i] = static_cast<uint8_t>(bits_as<uint32_t>(scale) >> 23);
    } else {
      store(bytes.data(), dtype, i, scale);
    }
  }
  TensorView scales = maker.add(side.scales_name, side.role, dtype, size, side.role);
  maker.device.copy_from_host(scales, TensorView::dense(bytes.data(), dtype, size));
  if (!is_fine) scales.stride = {0, coding.scope == Scope::head ? 1 : 0, 0, 0};
  scales.size = whole;
  return scales;
}

Coded take_apart(Forms::Maker& maker, const Coding& coding, const Side& side) {
  const Tensor values = maker.device.to_host(maker.staged[side.role]);
  const double global_scale = coding.narrow_scales ? side.global_scale : 1;
  return {add_codes(maker, coding, side, values.view),
          add_scales(maker, coding, side, values.view, global_scale), global_scale};
}

Coded first_columns(const Coded& whole, const Coding& coding, int64_t columns) {
  return {whole.codes.slice(kColumn, 0, columns / codes_per_byte(coding)),
          whole.scales.slice(kColumn, 0, blocks_in(coding, columns)), whole.global_scale};
}

}  // namespace

void make_codes(Forms::Maker& maker) {
  const Coding coding = coding_of(maker.problem).value();
  const int32_t of_integers = coding.codes == Codes::int8 ? ATTN_I8 : ATTN_E2M1_PAIR;
  Coded coded{};
  for (const Side& side : kSides) {
    coded = is_within_keys(maker.problem, side.role) ? first_columns(coded, coding, maker.problem.latent)
                                                     : take_apart(maker, coding, side);
    maker.pass(side.codes, coded.codes, coding.fp8 ? static_cast<int32_t>(*coding.fp8) : of_integers);
    maker.pass(side.scales, coded.scales,
               coding.powers_of_two ? std::optional<int32_t>(ATTN_E8M0) : std::nullopt);
    maker.before_each_call(
        [&side, factor = coded.global_scale](AttnCall& call) { call.*side.global = factor; });
  }
}

}  // namespace attn
