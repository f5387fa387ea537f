#include "attention/python_source.hpp"

#include <fmt/format.h>

#include <map>

namespace attn {
namespace {

std::string literal(double value, DType dtype) {
  if (dtype == DType::boolean) return value != 0 ? "True" : "False";
  return dtype == DType::i32 && std::isfinite(value) ? fmt::format("{:.0f}", value) : python_number(value);
}

std::string dtype_text(DType dtype) {
  return fmt::format("torch.{}", dtype == DType::i32 ? "int64" : torch_name_of(dtype));
}

std::string tensor_text(const Table& table) {
  std::vector<std::string> values;
  values.reserve(table.values.size());
  for (const double value : table.values) values.push_back(literal(value, table.dtype));
  return fmt::format("torch.tensor([{}], dtype={}, device=device).view({})", fmt::join(values, ", "),
                     dtype_text(table.dtype), fmt::join(table.shape, ", "));
}

}  // namespace

std::string python_number(double value) {
  if (!std::isfinite(value)) return fmt::format("float(\"{}\")", value);
  const std::string digits = fmt::to_string(value);
  return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
}

PythonSource python_source(const Term& root, std::string_view maker, std::span<const Op> leaves) {
  std::map<uint64_t, std::string> names;
  std::vector<std::string> tables;
  std::vector<std::string> table_names;
  std::string body;
  int values = 0;
  for (const Term& term : nodes_of(root)) {
    std::vector<std::string> of;
    for (const Term& operand : term->operands) of.push_back(names.at(operand->hash));
    std::string text(operation_of(term->op).python);
    if (term->op == Op::constant)
      text = fmt::format(term->value < 0 ? fmt::runtime("({})") : fmt::runtime("{}"),
                         literal(term->value, term->dtype));
    if (of.empty()) {
      names.emplace(term->hash, text);
      continue;
    }
    if (const auto& table = term->table) {
      const auto [name, is_new] = names.emplace(table->hash, fmt::format("t{}", tables.size()));
      if (is_new) tables.push_back(tensor_text(*table)), table_names.push_back(name->second);
      text = fmt::format("{}[{}]", name->second, fmt::join(of, ", "));
    } else if (term->op == Op::input) {
      const auto role = static_cast<Role>(term->value);
      text = fmt::format("t[\"{}\"][b, h, {}]", name_of(role),
                         rule_of(role).axes == TensorRule::Axes::pairs ? "q_idx, kv_idx" : "0, 0");
    } else {
      of.resize(3);
      text = fmt::format(fmt::runtime(text), of[0], of[1], of[2], dtype_text(term->dtype));
    }
    const std::string& name = names.emplace(term->hash, fmt::format("x{}", values++)).first->second;
    body += fmt::format("        {} = {}\n", name, text);
  }
  std::vector<std::string_view> parameters;
  for (const Op leaf : leaves) parameters.push_back(operation_of(leaf).python);
  if (std::ranges::count(leaves, Op::offset) > 0) parameters.emplace_back("t");
  const std::string result =
      root->op == Op::constant
          ? fmt::format("torch.full_like(q_idx, {}, dtype={})", names.at(root->hash), dtype_text(root->dtype))
          : names.at(root->hash);
  return {fmt::format("def {}({}):\n    def function({}):\n{}        return {}\n\n    return function\n",
                      maker, fmt::join(table_names, ", "), fmt::join(parameters, ", "), body, result),
          fmt::format("{}", fmt::join(tables, ", "))};
}

}  // namespace attn
