#include "io/formats/entry.hpp"

namespace attn {

void Entries::charge(size_t bytes) {
  charged_ += bytes;
  if (charged_ > size_t{64} << 20) reject("its names and options come to more than the limit of 64 MiB");
}

void Entries::add(const std::string& name, Value value) {
  if (items.size() >= 100'000) reject("it holds more than the limit of 100,000 entries");
  charge(name.size());
  if (const auto* text = std::get_if<std::string>(&value)) charge(text->size());
  if (const auto* list = std::get_if<std::vector<double>>(&value)) charge(list->size() * sizeof(double));
  items.push_back({name, std::move(value), {}});
}

void Entries::add_later(const std::string& name, std::function<Value()> load) {
  add(name, Array{});
  items.back().load = std::move(load);
}

std::string child_name(const std::string& parent, std::string_view key) {
  if (parent.size() + key.size() > 1024) reject("a name is longer than the limit of 1,024 bytes");
  std::string name = parent.empty() ? parent : parent + ".";
  for (const char letter : key) name += static_cast<unsigned char>(letter) < ' ' ? '?' : letter;
  return name;
}

}  // namespace attn
