// A function as case files hold it. Reading one runs nothing, and checks everything that evaluation relies
// on.
#include <map>

#include "attention/compiler.hpp"
#include "attention/json.hpp"
#include "core/json_fields.hpp"
#include "core/reject.hpp"

namespace attn {
namespace {

using nlohmann::json;

constexpr size_t kMostNodes = 1024;
constexpr int kMostDepth = 128;
constexpr size_t kMostAxes = 6;
constexpr int64_t kMostValues = 1 << 22;
/// The rest are for what a program puts around a function.
constexpr int kOwnRegisters = kRegisters - 6;

/// JSON has no infinities, and its integers no -0.
json json_of(double number) {
  if (std::isinf(number)) return number < 0 ? "-inf" : "inf";
  if (number == 0 && std::signbit(number)) return number;
  return std::abs(number) < 0x1p53 && number == std::trunc(number) ? json(static_cast<int64_t>(number))
                                                                   : json(number);
}

double number_of(const json& value, DType dtype) {
  double number = value == "-inf" ? -arithmetic::kInfinity : arithmetic::kInfinity;
  if (value != "-inf" && value != "inf") value.get_to(number);
  require(is_floating(dtype) || number == std::trunc(number), "{} is no whole number", number);
  require(dtype != DType::boolean || number == 0 || number == 1, "{} is no boolean", number);
  return number;
}

std::shared_ptr<const Table> table_of(const json& stored, int64_t& room) {
  const auto dtype = stored.at("dtype").get<DType>();
  const auto shape = stored.at("shape").get<std::vector<int64_t>>();
  require(!shape.empty() && shape.size() <= kMostAxes, "a captured tensor must have 1 to {} axes", kMostAxes);
  int64_t count = 1;
  for (const int64_t size : shape) {
    require(size > 0, "a captured tensor is empty");
    require(size <= room / count, "its captured tensors hold more than the limit of {} values", kMostValues);
    count *= size;
  }
  room -= count;
  const json& elements = stored.at("values");
  require(elements.is_array() && std::ssize(elements) == count, "a captured tensor lacks its {} values",
          count);
  std::vector<double> values;
  for (const json& element : elements) values.push_back(number_of(element, dtype));
  return std::make_shared<const Table>(dtype, shape, std::move(values));
}

Term term_of(const json& node, const std::vector<Term>& earlier,
             const std::vector<std::shared_ptr<const Table>>& tables) {
  const auto name = node.at("op").get<std::string>();
  const auto* operation = std::ranges::find(kOperations, name, &Operation::name);
  require(operation != kOperations.end() && !name.empty(), "the operation {} is not known",
          node.at("op").dump());
  if (operation->op < Op::constant) return Term::of(operation->op);
  const auto dtype = node.at("dtype").get<DType>();
  if (operation->op == Op::constant) return Term::constant(number_of(node.at("value"), dtype), dtype);
  std::vector<Term> operands;
  for (const int64_t at : node.at("of").get<std::vector<int64_t>>()) {
    require(at >= 0 && at < std::ssize(earlier), "node {} uses node {}, which does not come before it",
            earlier.size(), at);
    operands.push_back(earlier[at]);
  }
  const auto all = [&](bool (*test)(DType)) {
    return std::ranges::all_of(operands, [&](const Term& term) { return test(term->dtype); });
  };
  if (operation->op == Op::lookup) {
    const auto table = node.at("table").get<int64_t>();
    require(table >= 0 && table < std::ssize(tables) && tables[table]->shape.size() == operands.size() &&
                all([](DType type) { return type == DType::i32; }),
            "node {} needs a table, and an integer for each of its axes", earlier.size());
    return Term::lookup(tables[table], operands);
  }
  require(std::ssize(operands) == operation->arity, "{} takes {} operands", name, operation->arity);
  // Only 0 and 1 may pass for booleans.
  const bool keeps_booleans =
      (operation->op >= Op::both && operation->op <= Op::differ) || operation->op == Op::select;
  require(dtype != DType::boolean || operation->gives == Operation::Gives::boolean ||
              operation->op == Op::cast ||
              (keeps_booleans && all([](DType type) { return type == DType::boolean; })),
          "node {} gives no boolean", earlier.size());
  return Term::of(operation->op, operands, dtype);
}

}  // namespace

void to_json(json& stored, const Function& function) {
  stored = {{"name", function.name}, {"nodes", json::array()}, {"tables", json::array()}};
  std::map<uint64_t, size_t> nodes;
  std::map<uint64_t, size_t> tables;
  for (const Term& term : nodes_of(function.term.value())) {
    json node{{"op", operation_of(term->op).name}, {"dtype", term->dtype}};
    for (const Term& operand : term->operands) node["of"].push_back(nodes.at(operand->hash));
    if (term->op == Op::constant) node["value"] = json_of(term->value);
    if (const auto& table = term->table) {
      const auto [place, is_new] = tables.emplace(table->hash, tables.size());
      node["table"] = place->second;
      if (is_new) {
        json values;
        for (const double value : table->values) values.push_back(json_of(value));
        stored["tables"].push_back(
            {{"dtype", table->dtype}, {"shape", table->shape}, {"values", std::move(values)}});
      }
    }
    nodes.emplace(term->hash, nodes.size());
    stored["nodes"].push_back(std::move(node));
  }
}

void from_json(const json& stored, Function& function) {
  const json& nodes = stored.at("nodes");
  require(nodes.is_array() && !nodes.empty() && nodes.size() <= kMostNodes,
          "a function must have from 1 to the limit of {} operations", kMostNodes);
  int64_t room = kMostValues;
  std::vector<std::shared_ptr<const Table>> tables;
  for (const json& table : stored.at("tables")) tables.push_back(table_of(table, room));
  std::vector<Term> terms;
  for (const json& node : nodes) {
    const Term& term = terms.emplace_back(term_of(node, terms, tables));
    require(term->depth <= kMostDepth, "a function nests deeper than the limit of {} operations", kMostDepth);
    require(!std::isnan(term->value), "a constant of the function is NaN");
  }
  Compiler().compile(terms.back(), kOwnRegisters);
  function = {terms.back(), stored.at("name").get<std::string>().substr(0, 64)};
  std::ranges::replace_if(function.name, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
}

Function function_from_text(std::string_view text) {
  limit_json(text, "the function", kLongestJson);
  try {
    return json::parse(text).get<Function>();
  } catch (const json::exception& error) {
    reject("it is no traced function: {:.200}", error.what());
  }
}

}  // namespace attn
