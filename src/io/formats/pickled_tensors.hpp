#pragma once

#include "io/formats/entry.hpp"
#include "io/formats/pickle.hpp"

namespace attn {

/// The bytes of the storage that a torch.save file keeps under `key`.
using StorageSource = std::function<Bytes(const std::string& key)>;

/// Adds the tensors, numpy arrays and options in a pickle, under `name`.
void read_pickled_tensors(std::shared_ptr<const Pickle> pickle, StorageSource storages,
                          const std::string& name, Entries& entries);

}  // namespace attn
