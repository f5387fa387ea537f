#pragma once

#include "io/formats/entry.hpp"

namespace attn {

/// How numpy lays out an array, in a .npy file or in a pickle.
struct NumpyLayout {
  std::string type;  ///< "<f4", "|b1", "<U5"; or the name of a type of ml_dtypes.
  Shape shape;
  bool fortran_order = false;
};

/// The array in `data`, or the text if it is one string. Throws InputError if `data` is too short.
Value numpy_value(const Bytes& data, const NumpyLayout& layout);

}  // namespace attn
