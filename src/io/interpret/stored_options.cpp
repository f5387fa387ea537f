#include "io/interpret/stored_options.hpp"

#include <algorithm>

#include "attention/names.hpp"

namespace attn {
namespace {

void refuse_unmodelled(const Fields& fields) {
  for (const auto& [name, field] : fields.named) {
    const auto* array = std::get_if<Array>(&field.value);
    const KnownName& known = *find_name(name);
    const bool is_function = known.option != nullptr && known.option->form() == Option::Form::function;
    const bool object =
        array != nullptr && (is_function || (name == "bias" && array->element == Element::other));
    if (object || (known.kind == NameKind::unmodelled && field.active())) {
      throw Inconclusive(fmt::format("{} is not modelled; if the kernel did not use it, pass --map {}=none",
                                     field.label, name));
    }
  }
}

Given given_in(const Field& field, const Option& option) {
  const auto* text = std::get_if<std::string>(&field.value);
  const bool takes_text = option.form() == Option::Form::choice || option.form() == Option::Form::function ||
                          option.form() == Option::Form::text;
  return text != nullptr && takes_text ? Given{.text = *text} : Given{field.numbers()};
}

void read_option(const Fields& fields, const Option& option, Problem& problem) {
  if (const Field* field = fields.find(option.name)) {
    const Given given = given_in(*field, option);
    blaming(field->label, [&] { option.read(given, problem); });
  }
  for (const Member& member : option.members) {
    const Field* field = option.members.size() > 1 ? fields.find(member.key) : nullptr;
    if (field == nullptr) continue;
    const double number = field->number();
    blaming(field->label, [&] { option.read(member, number, problem); });
  }
}

/// A gradient of size 1 along an axis is the sum over it.
int64_t summed_axes_of(const Field& gradient) {
  const Shape& shape = gradient.array().shape;
  int64_t axes = 0;
  for (int axis = 0; axis < 4; ++axis) {
    const int64_t at = std::ssize(shape) - 4 + axis;
    axes |= at < 0 || shape[at] == 1 ? 1 << axis : 0;
  }
  return axes;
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
  for (const Option* option : kOptions) {
    if (option->form() != Option::Form::none) {
      if (flags.find(*option) == nullptr) read_option(fields, *option, problem);
    } else if (const Field* field = option->tensor ? fields.find(name_of(*option->tensor)) : nullptr) {
      const bool is_summed =
          std::holds_alternative<std::optional<int64_t> Problem::*>(option->members[0].field);
      option->read(option->members[0], is_summed ? static_cast<double>(summed_axes_of(*field)) : 1, problem);
    }
  }
  problem.backward = fields.find("dout") != nullptr;
  flags.apply_to(problem);
  if (problem.dropout > 0) {
    if (const Field* field = fields.find("dropout_seed")) problem.dropout_seed = field->seed();
    if (const Field* field = fields.find("dropout_offset")) problem.dropout_offset = field->seed();
  }
  read_tables(fields, problem);
  saved.align_stated = flags.find(kAlign) != nullptr || fields.find("align") != nullptr;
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
