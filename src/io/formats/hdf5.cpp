#include "io/formats/hdf5.hpp"

namespace attn {
namespace {

std::recursive_mutex library_mutex;

Hdf5Id half_type(size_t exponent_bits) {
  const size_t mantissa_bits = 15 - exponent_bits;
  Hdf5Id type(H5Tcopy(H5T_IEEE_F32LE));
  hdf5_check(H5Tset_fields(type, 15, mantissa_bits, exponent_bits, 0, mantissa_bits));
  hdf5_check(H5Tset_size(type, 2));
  hdf5_check(H5Tset_ebias(type, (size_t{1} << (exponent_bits - 1)) - 1));
  return type;
}

Hdf5Id boolean_type() {
  Hdf5Id type(H5Tenum_create(H5T_STD_I8LE));
  for (const int8_t value : {0, 1}) hdf5_check(H5Tenum_insert(type, value == 0 ? "FALSE" : "TRUE", &value));
  return type;
}

}  // namespace

int64_t hdf5_check(int64_t status) {
  if (status >= 0) return status;
  std::string cause = "unknown cause";
  const auto innermost = [](unsigned number, const H5E_error2_t* error, void* text) {
    if (number == 0 && error->desc != nullptr) *static_cast<std::string*>(text) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, innermost, &cause);
  reject("HDF5 error: {}", cause);
}

Hdf5Scope::Hdf5Scope() : lock_(library_mutex) {
  // A case file may be written from an exit handler, after the one that would shut HDF5 down.
  H5dont_atexit();
  H5Eget_auto2(H5E_DEFAULT, &printer_, &printer_data_);
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  H5PLget_loading_state(&plugins_);
  H5PLset_loading_state(0);
}

Hdf5Scope::~Hdf5Scope() {
  H5PLset_loading_state(plugins_);
  H5Eset_auto2(H5E_DEFAULT, printer_, printer_data_);
}

Hdf5Id hdf5_type(Element element) {
  switch (element) {
    case Element::f16:
      return half_type(5);
    case Element::bf16:
      return half_type(8);
    case Element::boolean:
      return boolean_type();
    case Element::f32:
      return Hdf5Id(H5Tcopy(H5T_IEEE_F32LE));
    case Element::f64:
      return Hdf5Id(H5Tcopy(H5T_IEEE_F64LE));
    default:
      break;
  }
  const bool is_signed =
      element == Element::i8 || element == Element::i16 || element == Element::i32 || element == Element::i64;
  Hdf5Id type(H5Tcopy(is_signed ? H5T_STD_I64LE : H5T_STD_U64LE));
  hdf5_check(H5Tset_size(type, size_of(element)));
  return type;
}

Hdf5Id hdf5_text_type() {
  Hdf5Id type(H5Tcopy(H5T_C_S1));
  hdf5_check(H5Tset_size(type, H5T_VARIABLE));
  hdf5_check(H5Tset_cset(type, H5T_CSET_UTF8));
  return type;
}

}  // namespace attn
