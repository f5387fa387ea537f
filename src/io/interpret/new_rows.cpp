#include "io/interpret/new_rows.hpp"

#include <algorithm>

#include "attention/names.hpp"
#include "attention/slots.hpp"
#include "core/text.hpp"

namespace attn {
namespace {

struct Side {
  Role role;
  std::string_view rows, after;
};
constexpr Side kSides[] = {{Role::k, "k_new", "k_cache_after"}, {Role::v, "v_new", "v_cache_after"}};
/// Lengths under these names do not count the new rows.
constexpr std::string_view kBeforeTheCall[] = {"cache_seqlens", "context_lens"};

const Field* appended(const Fields& fields, std::string_view name) {
  const auto found = fields.appended.find(name);
  return found == fields.appended.end() ? nullptr : &found->second;
}

/// It means nothing in a call that does not append, so it has no known name.
bool is_slot_mapping(const Leftover& leftover) {
  const KnownName& known = *std::ranges::find(all_names(), "slot_mapping", &KnownName::name);
  const std::string name = lower_case(leftover.name.substr(leftover.name.find_last_of("./") + 1));
  return std::holds_alternative<Array>(leftover.field.value) &&
         (name == known.name || std::ranges::count(parts_of(known.other_spellings), name) != 0);
}

/// In the type that the cache was given, which it had in the file too.
Field with_type_of(const TensorView& cache, Field field) {
  auto& array = std::get<Array>(field.value);
  if (!is_floating(array.element)) {
    require(size_of(array.element) == size_of(cache.dtype), "{} is {}, which cannot hold the bits of {}",
            field.label, name_of(array.element), name_of(cache.dtype));
    array.element = element_of(cache.dtype);
  }
  if (array.element != element_of(cache.dtype)) array = converted(array, cache.dtype);
  return field;
}

/// Calls `visit` with the two addresses and the size of each piece that is contiguous in both.
void for_each_piece(const TensorView& a, const TensorView& b, const auto& visit) {
  const int64_t width = size_of(a.dtype);
  const int64_t run = a.stride[kColumn] == 1 && b.stride[kColumn] == 1 ? a.size[kColumn] : 1;
  for (int64_t i = 0; i < a.count(); i += run) {
    const Dims at = unflatten(i, a.size);
    visit(static_cast<char*>(a.data) + a.offset(at) * width,
          static_cast<const char*>(b.data) + b.offset(at) * width, run * width);
  }
}

void copy_bits(const TensorView& to, const TensorView& from) {
  for_each_piece(to, from, [](char* a, const char* b, int64_t bytes) { std::memcpy(a, b, bytes); });
}

bool holds_already(const TensorView& cache, const TensorView& rows, std::span<const NewRun> runs) {
  bool is_same = !runs.empty();
  for (const NewRun& run : runs) {
    for_each_piece(run.cached.of(cache), run.given.of(rows),
                   [&](const char* a, const char* b, int64_t bytes) {
                     is_same = is_same && std::memcmp(a, b, bytes) == 0;
                   });
  }
  return is_same;
}

void check_slots(const Field& field, const Problem& problem, std::span<const NewRun> runs) {
  const std::vector<int32_t> slots = field.indices();
  const Dims queries = problem.shape_of(Role::q);
  require(std::ssize(slots) == queries[kBatch] * queries[kRow], "{} must hold {} slots, but holds {}",
          field.label, queries[kBatch] * queries[kRow], slots.size());
  for (const auto& [given, cached] : runs) {
    for (int64_t row = 0; row < given.rows; ++row) {
      const int64_t token = given.batch * queries[kRow] + given.row + row;
      const int64_t slot = cached.batch * problem.shape_of(Role::k)[kRow] + cached.row + row;
      require(slots[token] == slot,
              "{}[{}] is {}, but by the lengths and pages that token's key is in slot {}", field.label, token,
              slots[token], slot);
    }
  }
}

}  // namespace

void set_new_rows_apart(Fields& fields) {
  const Field* cache = fields.find("k") != nullptr ? fields.find("k") : fields.find("kv");
  const auto slots = std::ranges::find_if(fields.leftovers, is_slot_mapping);
  const bool has_places = fields.find("seqused_k") != nullptr || fields.find("block_table") != nullptr ||
                          slots != fields.leftovers.end();
  if (fields.find("k_new") == nullptr || cache == nullptr || cache->array().on_device || !has_places) return;
  if (fields.find("indices") != nullptr || fields.find("k_scale") != nullptr) return;
  for (const Side& side : kSides) {
    for (const std::string_view name : {side.rows, side.after}) {
      const Field* field = fields.find(name);
      if (field == nullptr) continue;
      blaming(field->label, [&] { limit_repetition(field->array()); });
      if (field->array().element != cache->array().element) {
        throw Inconclusive(fmt::format("{} is {}, and appending to a cache of {} is not modelled for that",
                                       field->label, name_of(field->array().element),
                                       name_of(cache->array().element)));
      }
      fields.appended.insert(fields.named.extract(name));
    }
  }
  if (slots != fields.leftovers.end()) {
    fields.appended["slot_mapping"] = slots->field;
    fields.leftovers.erase(slots);
  }
  fields.named.try_emplace(kAppend.name, Field{kAppend.name, true});
}

void count_new_rows(const Fields& fields, Problem& problem) {
  const Field* lengths = fields.find("seqused_k");
  if (fields.appended.empty() || lengths == nullptr || std::ssize(problem.seqused_k) != problem.batch) return;
  const std::string label = lower_case(lengths->label);
  if (std::ranges::none_of(kBeforeTheCall, [&](auto name) { return label.find(name) != std::string::npos; }))
    return;
  for (int64_t i = 0; i < problem.batch; ++i) {
    const std::vector<int32_t>& offsets = problem.cu_seqlens_q;
    const int64_t rows = offsets.empty() ? problem.q_len : int64_t{offsets[i + 1]} - offsets[i];
    int32_t& length = problem.seqused_k[i];
    require(length >= 0, "{}[{}] is {}, below 0", lengths->label, i, length);
    length = static_cast<int32_t>(std::clamp<int64_t>(length + rows, 0, INT32_MAX));
  }
}

void put_new_rows(const Fields& fields, Order queries, Order keys, SavedCase& saved) {
  if (fields.appended.empty()) return;
  const Problem& problem = saved.problem;
  if (const auto obstacle = obstacle_to_appending(problem))
    reject("{} cannot be appended: {}", appended(fields, "k_new")->label, *obstacle);
  const std::vector<NewRun> runs = new_runs(problem);
  if (const Field* slots = appended(fields, "slot_mapping")) check_slots(*slots, problem, runs);

  const auto owners = std::make_shared<std::vector<std::shared_ptr<const void>>>(1, saved.keep_alive);
  saved.keep_alive = owners;
  for (const auto& [role, rows_name, after_name] : kSides) {
    TensorView& cache = saved.tensors[role];
    if (role == Role::v && problem.latent > 0) {
      cache = saved.tensors[Role::k].slice(kColumn, 0, problem.latent);
      saved.origins[role] = {saved.origins[role].name, cache.stride};
      continue;
    }
    require(appended(fields, rows_name) != nullptr, "there is {}, but no {}",
            appended(fields, "k_new")->label, rows_name);
    const Field given = with_type_of(cache, *appended(fields, rows_name));
    const Dims size = problem.shape_of(Role::q);
    const TensorView rows =
        result_view(given, queries, {size[kBatch], problem.kv_heads, size[kRow], cache.size[kColumn]});
    const Bytes memory = allocate_bytes(cache.count() * size_of(cache.dtype));
    TensorView whole = TensorView::dense(memory.data, cache.dtype, cache.size);
    if (keys != Order::heads_first) whole.stride = dense_strides(cache.size, {kBatch, kRow, kHead, kColumn});
    const bool is_late_copy = holds_already(cache, rows, runs);
    copy_bits(whole, cache);
    for (const NewRun& run : runs) copy_bits(run.cached.of(whole), run.given.of(rows));
    cache = whole;
    saved.origins[role] = {saved.origins[role].name, whole.stride};
    owners->push_back(memory.owner);

    if (const Field* stored = appended(fields, after_name)) {
      const Field after = with_type_of(cache, *stored);
      saved.caches_after[role] = result_view(after, keys, cache.size);
      owners->push_back(after.array().keep_alive);
      if (is_late_copy) {
        saved.assumed.push_back(fmt::format(
            "{} already holds the new rows; unless it was copied before the call, writes to other slots are "
            "not checked",
            saved.origins[role].name));
      }
    } else {
      saved.assumed.push_back(fmt::format("there is no {}, so what the call wrote to {} is not checked",
                                          after_name, name_of(role)));
    }
  }
}

}  // namespace attn
