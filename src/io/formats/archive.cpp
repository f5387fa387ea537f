#include <utility>

#include "io/formats/pickled_tensors.hpp"
#include "io/formats/zip.hpp"

namespace attn {
namespace {

void read_torch_archive(const std::shared_ptr<Zip>& zip, const std::string& folder, const std::string& name,
                        Entries& entries) {
  if (zip->members().contains(folder + "byteorder") && zip->read(folder + "byteorder").text() == "big") {
    reject("it was saved by PyTorch on a big-endian machine, which is not supported");
  }
  const auto storages = [zip, folder](const std::string& key) { return zip->read(folder + "data/" + key); };
  read_pickled_tensors(std::make_shared<Pickle>(zip->read(folder + "data.pkl"), 0), storages, name, entries);
}

void read_npz_member(const std::shared_ptr<Zip>& zip, const std::string& member, const std::string& record,
                     Entries& entries) {
  const std::string name = child_name(record, member.substr(0, member.size() - 4));
  const Zip::Member& info = zip->members().at(member);
  // Only a look inside tells an array from a pickled dict of options, but a large member is not worth
  // inflating for that.
  if (!info.compressed || info.size < 1 << 16) {
    read_npy(zip->read(member), name, entries);
    return;
  }
  entries.add_later(name, [zip, member] {
    Entries inner;
    read_npy(zip->read(member), "", inner);
    return inner.items.size() == 1 ? inner.items[0].get() : Array{};
  });
}

/// Where the archive that ends at `end` begins, by the size and offset of its directory. 0 if it cannot tell.
int64_t start_of_archive(const Bytes& file, int64_t end) {
  constexpr std::string_view kWhat = "the zip directory";
  constexpr int64_t kRecord = 22;
  constexpr int64_t kWideRecords = 56 + 20;  // Of zip64, which come before it.
  const auto is_at = [&](int64_t at, std::string_view mark) {
    return at >= 0 && file.text().substr(at).starts_with(mark);
  };
  if (!is_at(end - kRecord, "PK\5\6")) return 0;
  const bool wide = is_at(end - kRecord - kWideRecords, "PK\6\6");
  const int64_t record = end - kRecord - (wide ? kWideRecords : 0);
  const uint64_t size =
      wide ? file.number<uint64_t>(record + 40, kWhat) : file.number<uint32_t>(record + 12, kWhat);
  const uint64_t offset =
      wide ? file.number<uint64_t>(record + 48, kWhat) : file.number<uint32_t>(record + 16, kWhat);
  if (std::cmp_greater(size, record) || offset > record - size) return 0;
  return record - static_cast<int64_t>(size + offset);
}

/// Archives that were appended to one another are found from the last.
int64_t size_of_first_archive(const Bytes& file) {
  int64_t end = file.size;
  for (int64_t start = 0; (start = start_of_archive(file, end)) > 0;) end = start;
  return end;
}

}  // namespace

int64_t read_archive(const Bytes& file, const std::string& record, Entries& entries) {
  const int64_t size = size_of_first_archive(file);
  const auto zip = std::make_shared<Zip>(file.slice(0, size, "the archive"));
  for (const auto& [name, member] : zip->members()) {
    const size_t inside = name.find('/') + 1;
    if (name.substr(inside) != "data.pkl") continue;
    read_torch_archive(zip, name.substr(0, inside), record, entries);
    return size;
  }
  for (const auto& [name, member] : zip->members()) {
    if (name.ends_with(".npy")) read_npz_member(zip, name, record, entries);
  }
  if (entries.items.empty()) reject("a zip archive, but not of torch.save or numpy.savez; unpack it first");
  return size;
}

}  // namespace attn
