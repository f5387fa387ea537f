#include "io/stored_options.hpp"

#include <algorithm>

#include "io/names.hpp"

namespace attn {
namespace {

void refuse_unmodelled(const Fields& fields) {
  for (const auto& [name, field] : fields.named) {
    const auto* array = std::get_if<Array>(&field.value);
    const bool object = name == "bias" && array != nullptr && array->element == Element::other;
    if (object || (find_name(name)->kind == NameKind::unmodelled && field.active())) {
      throw Inconclusive(fmt::format("{} is not modelled; if the kernel did not use it, pass --map {}=none",
                                     field.label, name));
    }
  }
}

Align align_of(const Field& field) {
  std::string text = field.text();
  std::ranges::replace(text, '_', '-');
  if (text == "top-left" || text == "upper-left") return Align::top_left;
  if (text == "bottom-right" || text == "lower-right") return Align::bottom_right;
  reject("{} must be top-left or bottom-right", field.label);
}

bool is_base_2(const Field& field) {
  if (field.text() == "e" || field.text() == "ln") return false;
  if (field.text() == "log2" || field.number() == 2) return true;
  if (std::abs(field.number() - std::exp(1.0)) < 1e-3) return false;
  reject("{} must be 2 or e", field.label);
}

bool is_modulo(const Field& field) {
  if (field.text() != "modulo" && field.text() != "grouped")
    reject("{} must be grouped or modulo", field.label);
  return field.text() == "modulo";
}

void read_window(const Fields& fields, Problem& problem) {
  if (const Field* field = fields.find("window")) {
    const std::vector<int32_t> bounds = field->indices();
    if (bounds.size() == 2) {
      problem.window_left = bounds[0];
      problem.window_right = bounds[1];
    } else if (bounds.size() > 2 || (bounds.size() == 1 && bounds[0] > 0)) {
      reject("{} is no pair, and libraries count a lone width in different ways; pass --window L,R",
             field->label);
    }
  }
  if (const Field* field = fields.find("window_left")) problem.window_left = field->integer();
  if (const Field* field = fields.find("window_right")) problem.window_right = field->integer();
}

void read_tables(const Fields& fields, Problem& problem) {
  if (const Field* field = fields.find("cu_seqlens"))
    problem.cu_seqlens_q = problem.cu_seqlens_k = field->indices();
  if (const Field* field = fields.find("cu_seqlens_q")) problem.cu_seqlens_q = field->indices();
  if (const Field* field = fields.find("cu_seqlens_k")) problem.cu_seqlens_k = field->indices();
  if (const Field* field = fields.find("seqused_k")) problem.seqused_k = field->indices();
  if (const Field* field = fields.find("block_table")) problem.block_table = field->indices();
  if (problem.block_table.empty()) return;
  // With pages, FlashAttention 2 gives the lengths as offsets.
  const std::vector<int32_t> offsets = std::move(problem.cu_seqlens_k);
  problem.cu_seqlens_k.clear();
  if (!problem.seqused_k.empty()) return;
  for (size_t i = 1; i < offsets.size(); ++i) {
    if (offsets[i - 1] < 0 || offsets[i] < offsets[i - 1]) {
      reject("cu_seqlens_k is out of order: entry {} is {} and the next is {}", i - 1, offsets[i - 1],
             offsets[i]);
    }
    problem.seqused_k.push_back(offsets[i] - offsets[i - 1]);
  }
}

}  // namespace

void read_stored_options(const Fields& fields, const ProblemFlags& flags, SavedCase& saved) {
  refuse_unmodelled(fields);
  Problem& problem = saved.problem;
  // What a flag overrides is not even read, so that the flag is a way past a value that we cannot understand.
  const auto stored = [&](std::string_view name, const auto& flag) {
    return flag ? nullptr : fields.find(name);
  };
  if (const Field* field = stored("causal", flags.causal)) problem.causal = field->number() != 0;
  if (const Field* field = stored("align", flags.align)) problem.align = align_of(*field);
  if (const Field* field = stored("scale", flags.scale)) problem.scale = field->number();
  if (const Field* field = stored("softcap", flags.softcap)) problem.softcap = field->number();
  if (const Field* field = stored("dropout", flags.dropout)) problem.dropout = field->number();
  if (const Field* field = stored("lse_base", flags.lse_base_2)) problem.lse_base_2 = is_base_2(*field);
  if (const Field* field = stored("kv_head_order", flags.kv_head_modulo))
    problem.kv_head_modulo = is_modulo(*field);
  if (const Field* field = stored("mask_inverted", flags.mask_inverted))
    problem.mask_inverted = field->number() != 0;
  if (!flags.window) read_window(fields, problem);
  problem.backward = fields.find("dout") != nullptr;
  flags.apply_to(problem);
  if (problem.dropout > 0) {
    if (const Field* field = fields.find("dropout_seed")) problem.dropout_seed = field->seed();
    if (const Field* field = fields.find("dropout_offset")) problem.dropout_offset = field->seed();
  }
  read_tables(fields, problem);
  problem.alibi = fields.find("alibi_slopes") != nullptr;
  problem.sinks = fields.find("sinks") != nullptr;
  saved.causal_stated = flags.causal || fields.find("causal") != nullptr;
  saved.align_stated = flags.align || fields.find("align") != nullptr;
}

std::optional<Layout> stored_layout(const Fields& fields) {
  const Field* field = fields.find("layout");
  const std::string text = field == nullptr ? "" : field->text();
  if (text == "bhsd") return Layout::bhsd;
  if (text == "bshd") return Layout::bshd;
  if (text == "thd") return Layout::thd;
  if (text == "sbhd") throw Inconclusive(field->label + " is sbhd; save the tensors as bshd, bhsd or thd");
  return std::nullopt;
}

}  // namespace attn
