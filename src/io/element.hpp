#pragma once

#include <string_view>

#include "core/dtype.hpp"

namespace attn {

/// What a saved array's elements may be. The first are those of DType, with the same values.
enum class Element : int32_t {
  f32,
  f16,
  bf16,
  e4m3,
  boolean,
  i32,
  f64,
  e5m2,
  i8,
  u8,
  i16,
  u16,
  u32,
  i64,
  u64,
  raw8,   ///< One byte of an unnamed format, as numpy saves an fp8 of ml_dtypes.
  raw16,  ///< Two such bytes.
  other,  ///< Never read.
};

/// Who spells it.
enum class Spelling { torch, numpy, safetensors, torch_storage };

int64_t size_of(Element element);
/// PyTorch's name: "bfloat16", "int64", "bool".
std::string_view name_of(Element element);
/// Any other name gives `other`. PyTorch's may have "torch." in front.
Element parse_element(std::string_view name, Spelling spelling = Spelling::torch);

constexpr Element element_of(DType dtype) { return static_cast<Element>(dtype); }
constexpr bool has_dtype(Element element) { return element < Element::i8; }
constexpr bool is_floating(Element element) {
  return has_dtype(element) && is_floating(static_cast<DType>(element));
}
constexpr bool is_integer(Element element) {
  return element == Element::i32 || (element >= Element::i8 && element <= Element::u64);
}

}  // namespace attn
