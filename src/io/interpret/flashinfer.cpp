#include "io/interpret/flashinfer.hpp"

#include <algorithm>
#include <set>

#include "attention/names.hpp"
#include "core/text.hpp"
#include "io/interpret/api_record.hpp"
#include "io/interpret/call.hpp"

namespace attn {
namespace {

namespace fs = std::filesystem;

/// Arguments that leave the mathematics alone. Any other that is set and not understood stops the call from
/// being judged, so that a new option of FlashInfer's cannot pass for a fault.
constexpr std::string_view kHarmless =
    " self backend out lse return_lse enable_pdl non_blocking use_tensor_cores use_fp16_qk_reduction o_dtype"
    " q_data_type kv_data_type o_data_type data_type num_qo_heads head_dim head_dim_qk head_dim_vo rope_scale"
    " rope_theta fixed_split_size disable_split_kv block_tables seq_lens seq_lens_q max_token_per_sequence"
    " max_sequence_kv qo_indptr_cpu kv_indptr_cpu uniform_q_len has_sinks num_kv_heads page_size ";

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

bool is_modelled(std::string_view function) {
  return function == "single_prefill_with_kv_cache" || function == "single_decode_with_kv_cache" ||
         function == "BatchDecodeWithPagedKVCacheWrapper.run" ||
         function == "BatchPrefillWithPagedKVCacheWrapper.run" ||
         function == "BatchPrefillWithRaggedKVCacheWrapper.run";
}

bool computes_attention(const std::string& function) {
  if (contains(function, ".") && !function.ends_with(".run")) return false;
  const std::string lower = lower_case(function);
  return std::ranges::any_of(std::array{"attention", "decode", "prefill", "fmha", "with_kv_cache", "xqa"},
                             [&](const char* word) { return contains(lower, word); });
}

/// The calls of wrapper methods in one dump directory, in the order in which they were made.
class Session {
 public:
  explicit Session(const fs::path& directory) {
    std::error_code error;
    for (const fs::directory_entry& item : fs::directory_iterator(directory, error)) {
      const std::string name = item.path().filename().string();
      if ((contains(name, ".plan_") || contains(name, ".__init___")) && is_api_dump(item.path()))
        records_.emplace_back(item.path());
    }
    if (fs::is_regular_file(directory / "session.jsonl", error)) log_ = map_file(directory / "session.jsonl");
  }

  /// The last call of `method` on the same object before `call`, or null.
  const ApiRecord* latest(const ApiRecord& call, std::string_view method) const {
    const ApiRecord* found = nullptr;
    for (const ApiRecord& record : records_) {
      if (record.owner == call.owner && record.function.ends_with(method) && !precedes(call, record) &&
          (found == nullptr || precedes(*found, record))) {
        found = &record;
      }
    }
    return found;
  }

 private:
  bool precedes(const ApiRecord& a, const ApiRecord& b) const {
    if (a.time != b.time) return a.time < b.time;
    // Times are in whole milliseconds.
    return log_.text().find(a.folder.filename().string()) < log_.text().find(b.folder.filename().string());
  }

  std::vector<ApiRecord> records_;
  Bytes log_;
};

/// Moves arguments over to the fields of a call as it understands them.
struct Translator {
  Arguments arguments;
  Fields fields;

  std::optional<Field> take(std::string_view name) {
    const auto found = arguments.find(name);
    if (found == arguments.end()) return std::nullopt;
    return std::move(arguments.extract(found).mapped());
  }
  Field require(std::string_view name) {
    std::optional<Field> field = take(name);
    if (!field) reject("the dump lacks the argument {}", name);
    return std::move(*field);
  }
  void pass_on(std::string_view theirs, std::string_view ours) {
    if (std::optional<Field> field = take(theirs)) fields.named[ours] = std::move(*field);
  }
  void set(std::string_view name, Value value) { fields.named[name] = {std::string(name), std::move(value)}; }
  double factor(std::string_view name) {
    const std::optional<Field> field = take(name);
    return field ? field->number() : 1;
  }

  /// FlashInfer lists each sequence's pages between two offsets into one array.
  void page_table(const std::string& prefix) {
    const std::vector<int32_t> offsets = require(prefix + "indptr").indices();
    const std::vector<int32_t> pages = require(prefix + "indices").indices();
    const std::vector<int32_t> last = require(prefix + "last_page_len").indices();
    const int64_t page_size = arguments["page_size"].integer();
    const int64_t batch = std::ssize(last);
    if (std::ssize(offsets) != batch + 1)
      reject("{}indptr has {} entries for {} sequences", prefix, offsets.size(), batch);
    int64_t width = 1;
    for (int64_t i = 0; i < batch; ++i) {
      if (offsets[i] < 0 || offsets[i] > offsets[i + 1] || offsets[i + 1] > std::ssize(pages)) {
        reject("{}indptr is out of order or past the {} indices: entry {} is {} and the next is {}", prefix,
               pages.size(), i, offsets[i], offsets[i + 1]);
      }
      if (offsets[i] < offsets[i + 1] && (last[i] < 0 || last[i] > page_size)) {
        reject("{}last_page_len[{}] is {}, outside a page of {}", prefix, i, last[i], page_size);
      }
      width = std::max<int64_t>(width, offsets[i + 1] - offsets[i]);
    }
    if (batch * width > 1 << 24) reject("its page table is above the limit of 2^24 entries");
    std::vector<double> table(batch * width);
    std::vector<double> used(batch);
    for (int64_t i = 0; i < batch; ++i) {
      std::copy(pages.begin() + offsets[i], pages.begin() + offsets[i + 1], table.begin() + i * width);
      const int64_t count = offsets[i + 1] - offsets[i];
      used[i] = count == 0 ? 0 : static_cast<double>(count - 1) * static_cast<double>(page_size) + last[i];
    }
    set("block_table", table);
    set("seqused_k", used);
  }

  void paged_cache() {
    const Field whole = require("paged_kv_cache");
    for (const int64_t part : {0, 1}) {
      std::optional<Field> field = take(fmt::format("paged_kv_cache__{}", part));
      if (!field) {
        const Array& both = whole.array();
        if (both.shape.size() < 4 || both.shape[1] != 2)
          reject("paged_kv_cache has shape {}", shape_text(both.shape));
        field = Field{fmt::format("paged_kv_cache[:, {}]", part), select(both, 1, part)};
      }
      fields.named[part == 0 ? "k" : "v"] = *field;
    }
    // Without the constructor's dump, the plan's sizes still tell the two orders apart.
    const Shape& shape = fields.named["k"].array().shape;
    if (!arguments.contains("kv_layout") && shape.size() == 4 && shape[1] != arguments["page_size"].integer())
      set("kv_layout", "HND");
  }

  void decode_queries() {
    const std::optional<Field> per_request = take("q_len_per_req");
    const int64_t rows = per_request ? per_request->integer() : 1;
    if (rows <= 1) return;
    std::vector<double> offsets(fields.named["seqused_k"].numbers().size() + 1);
    for (size_t i = 0; i < offsets.size(); ++i)
      offsets[i] = static_cast<double>(i) * static_cast<double>(rows);
    set("cu_seqlens_q", offsets);
    set("causal", true);
  }

  void options() {
    for (const std::string_view name : {"causal", "is_causal", "kv_layout", "window_left", "logits_soft_cap",
                                        "lse_base", "lse_layout", "sinks"}) {
      pass_on(name, find_name(name)->name);
    }
    const Shape& q = fields.named["q"].array().shape;
    const std::optional<Field> stated = take("sm_scale");
    const double extra = factor("q_scale") * factor("k_scale");
    if (stated || (extra != 1 && !q.empty())) {
      set("scale", extra * (stated ? stated->number() : 1 / std::sqrt(static_cast<double>(q.back()))));
    }
    if (factor("v_scale") != 1) throw Inconclusive("v_scale is not modelled");
    if (const auto mode = take("pos_encoding_mode"); mode && mode->text() != "none") {
      throw Inconclusive("pos_encoding_mode is not modelled");
    }
    for (const auto& [name, field] : arguments) {
      if (!contains(kHarmless, " " + name + " ") && field.active())
        throw Inconclusive(name + " is not modelled");
    }
  }

  void results(const fs::path& folder) {
    const std::optional<SourceFile> file = open_dumped(folder, "outputs");
    if (!file) {
      fields.assumed.emplace_back("the call left no outputs, as when it crashes");
      return;
    }
    for (const Entry& entry : file->entries) {
      if (entry.name != "result" && entry.name != "result_0" && entry.name != "result_1") continue;
      fields.named[entry.name == "result_1" ? "lse" : "out"] = {
          entry.name, blaming(file->path.string(), [&] { return entry.get(); })};
    }
  }
};

void join_plan(const ApiRecord& run, const Session& session, Translator& call) {
  const ApiRecord* plan = session.latest(run, ".plan");
  if (plan == nullptr) throw Inconclusive("no plan of this wrapper was dumped before it");
  call.arguments.merge(plan->arguments(true));
  if (const ApiRecord* constructor = session.latest(run, ".__init__")) {
    Arguments made_with = constructor->arguments(false);
    if (made_with.contains("jit_args")) throw Inconclusive("a custom JIT variant is not modelled");
    if (made_with.contains("kv_layout")) call.arguments["kv_layout"] = made_with["kv_layout"];
  }
  call.fields.assumed.push_back(fmt::format(
      "lengths and options are those of {}; forward() and fast_decode_plan() change them without a dump",
      plan->folder.filename().string()));
}

Fields translate(const ApiRecord& record, const Session& session) {
  if (!is_modelled(record.function)) throw Inconclusive("this function is not modelled");
  if (record.in_graph)
    throw Inconclusive("it ran in a CUDA graph, so its tensors may be those of a later replay");
  Translator call{record.arguments(true), {record.folder.string()}};
  call.set("causal", false);
  call.set("align", "bottom-right");
  call.set("kv_layout", "NHD");
  call.set("lse_base", 2.0);
  call.set("lse_layout", "NH");
  if (record.function.ends_with(".run")) join_plan(record, session, call);
  call.fields.named["q"] = call.require("q");
  call.pass_on("qo_indptr", "cu_seqlens_q");
  if (contains(record.function, "Paged")) {
    const bool decode = contains(record.function, "Decode");
    call.page_table(decode ? "" : "paged_kv_");
    call.paged_cache();
    if (decode) call.decode_queries();
  } else {
    for (const std::string_view name : {"k", "v"}) call.fields.named[name] = call.require(name);
    call.pass_on("kv_indptr", "cu_seqlens_k");
  }
  if (record.function == "single_prefill_with_kv_cache" && call.arguments.contains("custom_mask")) {
    call.pass_on("custom_mask", "bias");
    call.take("causal");
  }
  call.options();
  call.results(record.folder);
  if (record.function == "single_decode_with_kv_cache") {
    for (auto& [name, field] : call.fields.named) {
      if (name == "q" || name == "out") field.value = with_new_axis(field.array(), 0);
    }
  }
  return call.fields;
}

}  // namespace

std::vector<SavedCall> read_api_dumps(const std::vector<fs::path>& folders, const ReadOptions& options) {
  ReadOptions fixed = options;
  fixed.layout = Layout::thd;
  std::map<fs::path, Session> sessions;
  std::vector<SavedCall> calls;
  std::vector<std::string> doubts;
  std::set<std::string> others;
  for (const fs::path& folder : folders) {
    const ApiRecord record(folder);
    if (!computes_attention(record.function)) {
      if (!contains(record.function, "Wrapper.")) others.insert(record.function);
      continue;
    }
    const fs::path directory = (folder / "..").lexically_normal();
    const Session& session = sessions.try_emplace(directory, directory).first->second;
    try {
      calls.push_back(
          interpret_call(blaming(folder.string(), [&] { return translate(record, session); }), fixed));
    } catch (const Inconclusive& error) {
      doubts.emplace_back(error.what());
    }
  }
  if (calls.empty()) {
    throw Inconclusive(doubts.empty() ? folders[0].string() + ": no attention call was dumped here"
                                      : doubts[0]);
  }
  SavedCase& first = calls[0].readings[0];
  if (!doubts.empty())
    first.doubts.push_back(
        fmt::format("{} could not be judged: {}", counted(std::ssize(doubts), "call"), first_few(doubts)));
  if (!others.empty())
    first.assumed.push_back("not attention, so not checked: " + first_few({others.begin(), others.end()}));
  return calls;
}

}  // namespace attn
