// Feeds each input to the three readers that we wrote, and touches both ends of every array that comes out.

#include "io/formats/entry.hpp"

namespace attn {
namespace {

void touch(const Value& value) {
  const auto* array = std::get_if<Array>(&value);
  if (array == nullptr || array->element == Element::other || element_count(array->shape) == 0) return;
  for (const bool last : {false, true}) {
    Array corner = *array;
    while (!corner.shape.empty()) corner = select(corner, 0, last ? corner.shape[0] - 1 : 0);
    numbers_of(corner);
  }
}

void read(const Bytes& file, int format) {
  Entries entries;
  if (format == 0) read_pickle(file, "", entries);
  if (format == 1) read_npy(file, "", entries);
  if (format == 2) read_safetensors(file, "", entries);
  for (const Entry& entry : entries.items) touch(entry.get());
}

}  // namespace
}  // namespace attn

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const attn::Bytes file = attn::allocate_bytes(static_cast<int64_t>(size));
  std::memcpy(file.data, data, size);
  for (const int format : {0, 1, 2}) {
    try {
      attn::read(file, format);
    } catch (const attn::InputError&) {  // NOLINT(bugprone-empty-catch): a refusal is the right answer.
    }
  }
  return 0;
}
