#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "report/formats.hpp"
#include "report/markup.hpp"

namespace attn {
namespace {

// The ordered kind keeps what we write in reading order, but is quadratic and recursive on a stranger's file.
using OrderedJson = nlohmann::ordered_json;
using Json = nlohmann::json;

constexpr int kSchema = 1;
constexpr int64_t kLargestFile = int64_t{64} << 20;
constexpr int64_t kLargestInteger = int64_t{1} << 53;  // What every JSON reader holds exactly.

/// Fields that are left out when they hold nothing.
enum Presence { kAlways, kIfSet };

enum class Severity { error, warning };

// How each enumeration is spelled, in its order.
constexpr std::array<std::string_view, 2> spellings(Severity /*tag*/) { return {"error", "warning"}; }
constexpr std::array<std::string_view, 3> spellings(Answer /*tag*/) { return {"open", "refused", "judged"}; }
constexpr std::array<std::string_view, 2> spellings(Pass /*tag*/) {
  return {name_of(Pass::forward), name_of(Pass::backward)};
}
constexpr std::array<std::string_view, 3> spellings(Reach /*tag*/) {
  return {name_of(Reach::ordinary), name_of(Reach::edge), name_of(Reach::extreme)};
}

// Each record's keys are listed once, for writing and for reading.

void fields(auto& field, Note& note) {
  field("label", note.label);
  field("text", note.text);
}

void fields(auto& field, Dims& index) {
  field("batch", index[kBatch]);
  field("head", index[kHead]);
  field("row", index[kRow]);
  field("column", index[kColumn]);
}

void fields(auto& field, HeatMap& map) {
  field("labels", map.labels);
  field("rows", map.rows);
  field("rows_per_cell", map.rows_per_cell);
  field("ratios", map.ratios);
}

void fields(auto& field, MaskPicture& mask) {
  field("label", mask.label);
  field("first_row", mask.first_row);
  field("first_key", mask.first_key);
  field("expected", mask.expected);
  field("recovered", mask.recovered);
}

void fields(auto& field, Size& size) {
  field("error", size.error);
  field("relative", size.relative);
  field("elements", size.elements);
  field("share", size.share);
  field("keys", size.keys);
}

void fields(auto& field, Where& where) {
  field("module", where.module, kIfSet);
  field("step", where.step);
  field("stack", where.stack);
  field("replay", where.replay);
}

void fields(auto& field, Peaks& peaks) {
  field("module", peaks.module);
  field("steps", peaks.steps);
  field("q", peaks.largest[0]);
  field("k", peaks.largest[1]);
  field("v", peaks.largest[2]);
}

void fields(auto& field, Finding& finding) {
  field.derived("id", finding.id());
  field.required("code", finding.code);
  Severity severity = finding.is_error() ? Severity::error : Severity::warning;
  field("severity", severity);
  finding.lenient = is_error(finding.code) && severity == Severity::warning;
  field("reach", finding.reach);
  field("loud", finding.loud);
  field.required("message", finding.message);
  field("tensor", finding.tensor, kIfSet);
  field("index", finding.index);
  field("cause", finding.cause, kIfSet);
  field("key", finding.key, kIfSet);
  if (finding.key.starts_with(kAnyTensor) && !finding.fit)
    finding.fit = parse_cause(finding.key.substr(0, finding.key.find(',')).substr(std::strlen(kAnyTensor)));
  field("trigger", finding.trigger);
  field("size", finding.size);
  field("trial", finding.trial, kIfSet);
  field("notes", finding.notes, kIfSet);
  field("probe", finding.probe, kIfSet);
  field("case_number", finding.case_number);
  field("call", finding.call);
  field("rank", finding.rank);
  field("where", finding.where);
  field("history", finding.history, kIfSet);
  field("pass", finding.pass);
  field("occurrences", finding.occurrences);
  field("accepted", finding.accepted);
  field("case_file", finding.case_file, kIfSet);
  field("script", finding.script, kIfSet);
  field("replay", finding.replay, kIfSet);
  field("heat_map", finding.heat_map);
  field("mask", finding.mask);
}

void fields(auto& field, Tally& tally) {
  field("judged", tally.judged);
  field("refused", tally.refused);
}

void fields(auto& field, Figures& figures) {
  field("tensor", figures.tensor);
  field("typical", figures.typical);
  field("worst", figures.worst);
  field("allowance", figures.allowance);
  field("elements", figures.elements);
  field("unchecked", figures.unchecked);
}

void fields(auto& field, Question& question) {
  field.required("topic", question.topic);
  field.required("answer", question.answer);
  field("required", question.required);
  field("obstacle", question.obstacle, kIfSet);
}

void fields(auto& field, Coverage& coverage) {
  field("forward", coverage.forward);
  field("backward", coverage.backward);
  field("probes", coverage.probes);
  field("refusals", coverage.refusals);
  field("values", coverage.values);
  field("counts", coverage.counts);
  field("tensors", coverage.tensors);
  field("largest", coverage.largest);
  field.derived("unanswered", coverage.unanswered());
  field("plan", coverage.plan);
  field("planned_cases", coverage.planned_cases);
  field("planned_cases_run", coverage.planned_cases_run);
}

void fields(auto& field, Shard& shard) {
  field.required("index", shard.index);
  field.required("count", shard.count);
}

void fields(auto& field, Report& report) {
  field.derived("schema", kSchema);
  field.derived("tool", "attn-check");
  field.derived("verdict", name_of(report.verdict()));
  field("command", report.command);
  field("subject", report.subject);
  field("summary", report.summary, kIfSet);
  field("strict", report.strict);
  field("shard", report.shard);
  field("program_exit", report.program_exit);
  field.required("findings", report.findings);
  field("fixed", report.fixed);
  field("inconclusive", report.inconclusive);
  field("assumed", report.assumed);
  field("results", report.results);
  field.required("coverage", report.coverage);
  field("environment", report.environment);
}

class Writer {
 public:
  template <class T>
  static OrderedJson write(T& value) {
    if constexpr (std::is_integral_v<T> || std::is_same_v<T, std::string>) {
      return value;
    } else if constexpr (std::is_floating_point_v<T>) {
      if (std::isnan(value)) return "nan";
      if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
      // Widened, a float would print with nine digits of noise.
      return std::strtod(fmt::format("{}", value).c_str(), nullptr);
    } else if constexpr (std::is_same_v<T, Code>) {
      return name_of(value);
    } else if constexpr (std::is_enum_v<T>) {
      return spellings(value).at(static_cast<size_t>(value));
    } else {
      Writer writer;
      fields(writer, value);
      return std::move(writer.object_);
    }
  }
  template <class T>
  static OrderedJson write(std::vector<T>& items) {
    OrderedJson array = OrderedJson::array();
    for (T& item : items) array.push_back(write(item));
    return array;
  }
  template <class T>
  static OrderedJson write(std::map<std::string, T>& items) {
    Writer writer;
    for (auto& [key, item] : items) writer(key, item);
    return std::move(writer.object_);
  }

  template <class T>
  void operator()(const std::string& key, T& value, Presence presence = kAlways) {
    if constexpr (requires { value.empty(); }) {
      if (presence == kIfSet && value.empty()) return;
    }
    object_[key] = write(value);
  }
  template <class T>
  void operator()(const std::string& key, std::optional<T>& value) {
    if (value) (*this)(key, *value);
  }
  void required(const std::string& key, auto& value) { (*this)(key, value); }
  void derived(const std::string& key, OrderedJson value) { object_[key] = std::move(value); }

 private:
  OrderedJson object_ = OrderedJson::object();
};

void expect(bool holds, const std::string& key, const char* wanted) {
  if (!holds) throw InputError(fmt::format("\"{}\" is not {}", printable(key), wanted));
}

/// Keys that it does not know are ignored, so that a later version may add some.
class Reader {
 public:
  template <class T>
  static void read(const Json& json, const std::string& key, T& value) {
    if constexpr (std::is_same_v<T, bool>) {
      expect(json.is_boolean(), key, "true or false");
      value = json.get<bool>();
    } else if constexpr (std::is_integral_v<T>) {
      expect(json.is_number_integer() && std::abs(json.get<double>()) <= kLargestInteger, key,
             "a whole number of at most 2^53");
      value = json.get<T>();
    } else if constexpr (std::is_same_v<T, std::string>) {
      expect(json.is_string(), key, "a string");
      value = json.get<std::string>();
    } else if constexpr (std::is_floating_point_v<T>) {
      expect(json.is_number() || json == "nan" || json == "inf" || json == "-inf", key, "a number");
      value = static_cast<T>(json.is_number() ? json.get<double>() : std::stod(json.get<std::string>()));
    } else if constexpr (std::is_same_v<T, Code>) {
      const auto code = json.is_string() ? parse_code(json.get<std::string>()) : std::nullopt;
      expect(code.has_value(), key, "a finding code that this version knows");
      value = *code;
    } else if constexpr (std::is_enum_v<T>) {
      const auto names = spellings(value);
      const auto name = std::ranges::find(names, json.is_string() ? json.get<std::string>() : "");
      expect(name != names.end(), key, fmt::format("one of {}", fmt::join(names, ", ")).c_str());
      value = static_cast<T>(name - names.begin());
    } else {
      expect(json.is_object(), key, "an object");
      Reader reader(json);
      fields(reader, value);
    }
  }
  template <class T>
  static void read(const Json& json, const std::string& key, std::vector<T>& items) {
    expect(json.is_array(), key, "a list");
    for (const Json& item : json) read(item, key + "[]", items.emplace_back());
  }
  template <class T>
  static void read(const Json& json, const std::string& key, std::map<std::string, T>& items) {
    expect(json.is_object(), key, "an object");
    for (auto item = json.begin(); item != json.end(); ++item) read(*item, item.key(), items[item.key()]);
  }
  template <class T>
  static void read(const Json& json, const std::string& key, std::optional<T>& value) {
    read(json, key, value.emplace());
  }

  explicit Reader(const Json& object) : object_(object) {}
  void operator()(const std::string& key, auto& value, Presence /*presence*/ = kAlways) {
    if (object_.contains(key)) read(object_[key], key, value);
  }
  void required(const std::string& key, auto& value) {
    expect(object_.contains(key), key, "there");
    (*this)(key, value);
  }
  void derived(const std::string& /*key*/, const auto& /*value*/) {}

 private:
  const Json& object_;
};

bool holds(const Json& object, const char* key, const Json& value) {
  return object.contains(key) && object[key] == value;
}

Json parse_checked(auto&& source) {
  Json json = Json::parse(source);
  if (!holds(json, "tool", "attn-check"))
    throw InputError("is not a report of attn-check (--json writes one)");
  expect(holds(json, "schema", kSchema), "schema", "1, the one that this version reads");
  return json;
}

Report to_report(const Json& json) {
  Report report;
  Reader::read(json, "report", report);
  // 0.1.0 made no plan, and its verdicts stand.
  if (!json.at("coverage").contains("plan")) report.coverage.ask({"what the report lists", Answer::judged});
  expect(!report.shard || (report.shard->index >= 0 && report.shard->index < report.shard->count), "shard",
         "an index from 0 and a count above it");
  expect(holds(json, "verdict", name_of(report.verdict())), "verdict", "what the rest of the report implies");
  return report;
}

/// Gives the parsed file to `use`, and puts the path before any complaint.
auto with_report(const std::filesystem::path& path, const auto& use) {
  try {
    std::ifstream file(path);
    if (!file) throw InputError(fmt::format("cannot be read: {}", std::strerror(errno)));
    if (std::filesystem::is_directory(path)) throw InputError("is a folder, not a JSON report");
    if (std::filesystem::is_regular_file(path) && std::filesystem::file_size(path) > kLargestFile) {
      throw InputError("is larger than 64 MiB, the limit for a JSON report");
    }
    return use(parse_checked(file));
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", path.string(), error.what()));
  } catch (const Json::exception& error) {
    throw InputError(
        fmt::format("{}: is not a JSON report: {:.300}", path.string(), printable(error.what())));
  }
}

}  // namespace

std::string render_json(const Report& report) {
  Report copy = report;
  return Writer::write(copy).dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

Report parse_report(const std::string& json) { return to_report(parse_checked(json)); }

Report read_report(const std::filesystem::path& path) { return with_report(path, to_report); }

std::vector<Finding> read_findings(const std::filesystem::path& path) {
  return with_report(path, [](const Json& json) {
    std::vector<Finding> findings;
    Reader(json).required("findings", findings);
    return findings;
  });
}

std::string valid_utf8(std::string_view text) {
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace)).get<std::string>();
}

}  // namespace attn
