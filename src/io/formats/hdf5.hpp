#pragma once

#include <hdf5.h>

#include <mutex>
#include <utility>

#include "io/array.hpp"

namespace attn {

/// Throws InputError with HDF5's own account of the failure if `status` is negative.
int64_t hdf5_check(int64_t status);

/// Owns an identifier of any kind.
class Hdf5Id {
 public:
  explicit Hdf5Id(hid_t id) : id_(hdf5_check(id)) {}
  Hdf5Id(Hdf5Id&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  Hdf5Id& operator=(Hdf5Id&&) = delete;
  ~Hdf5Id() {
    if (id_ >= 0) H5Idec_ref(id_);
  }
  operator hid_t() const { return id_; }

 private:
  hid_t id_;
};

/// While it lives, this thread has HDF5 to itself, prints no errors and loads no plug-ins. The settings are
/// then put back, since h5py may be using the same library.
class Hdf5Scope {
 public:
  Hdf5Scope();
  ~Hdf5Scope();

 private:
  std::lock_guard<std::recursive_mutex> lock_;
  H5E_auto2_t printer_ = nullptr;
  void* printer_data_ = nullptr;
  unsigned plugins_ = 0;
};

/// The type that h5py reads as this element, in little-endian order. There is none for fp8.
Hdf5Id hdf5_type(Element element);
/// Text of any length.
Hdf5Id hdf5_text_type();

}  // namespace attn
