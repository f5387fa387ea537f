#include "cli/input_flags.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.hpp"

namespace attn {
namespace {

using Text = const std::string&;

constexpr int64_t kLargestSize = INT32_MAX;

int64_t parse_size(Text text) {
  const int64_t size = parse_integer(text, 1);
  if (size > kLargestSize) throw InputError(fmt::format("{} is above the limit of 2^31 - 1", text));
  return size;
}

Dims parse_shape(Text text) {
  const std::vector<std::string> parts = split(text, ',');
  if (parts.size() != 4) throw InputError(fmt::format("'{}' is not of the form B,H,S,D", text));
  return {parse_size(parts[0]), parse_size(parts[1]), parse_size(parts[2]), parse_size(parts[3])};
}

std::array<int64_t, 2> parse_window(Text text) {
  const std::vector<std::string> parts = split(text, ',');
  if (parts.size() != 2) throw InputError(fmt::format("'{}' is not of the form L,R; -1 is unbounded", text));
  return {parse_integer(parts[0], -1), parse_integer(parts[1], -1)};
}

DType parse_float_dtype(Text text) {
  const std::optional<DType> dtype = parse_dtype(text);
  if (!dtype || *dtype > DType::e4m3)
    throw InputError(fmt::format("'{}' is none of fp32, fp16, bf16 and fp8", text));
  return *dtype;
}

double parse_softcap(Text text) {
  if (parse_number(text) < 0) throw InputError(fmt::format("{} is negative", text));
  return parse_number(text);
}

double parse_rate(Text text) {
  const double rate = parse_number(text);
  if (rate < 0 || rate >= 1) throw InputError(fmt::format("{} is not at least 0 and below 1", text));
  return rate;
}

/// The position of the text among the choices.
int parse_choice(Text text, const std::vector<std::string>& choices) {
  const auto found = std::ranges::find(choices, text);
  if (found == choices.end())
    throw InputError(fmt::format("'{}' is not one of {}", text, fmt::join(choices, ", ")));
  return static_cast<int>(found - choices.begin());
}

}  // namespace

void declare_problem(Arguments& arguments, Pins& pins, bool lists) {
  // Where one value has commas of its own, a list is made by repeating the flag.
  const auto values = [&](const char* name, std::string_view value, auto& target, auto parse,
                          const char* help) {
    const bool splits = value.find(',') == std::string_view::npos;
    const auto add = [&target, parse, splits, lists](Text text) {
      const std::vector<std::string> parts = splits ? split(text, ',') : std::vector{text};
      if (!lists && parts.size() > 1) throw InputError("only audit takes a list of values");
      if (!lists) target.clear();
      for (const std::string& part : parts) target.push_back(parse(part));
    };
    arguments.option(name, std::string(value) + (lists && splits ? ",.." : ""), add, help);
  };
  arguments.group(lists ? "Problem (each flag pins what would otherwise vary)" : "Problem");
  values("--shape", "B,H,S,D", pins.shapes, parse_shape,
         "Batch, heads, queries and head size, always in this order");
  values("--kv-len", "N", pins.kv_lens, parse_size, "Keys");
  values("--kv-heads", "N", pins.kv_heads, parse_size, "Heads of K and V");
  values("--head-dim", "N", pins.head_dims, parse_size, "Head size");
  values("--v-dim", "N", pins.v_dims, parse_size, "Head size of V");
  values("--dtype", "DTYPE", pins.dtypes, parse_float_dtype, "fp32, fp16, bf16 or fp8");
  arguments.flag("--causal", pins.causal, "Queries see no later key");
  arguments.option(
      "--align", "top-left|bottom-right",
      [&](Text text) { pins.align = static_cast<Align>(parse_choice(text, {"top-left", "bottom-right"})); },
      "Where the diagonal lies when the lengths differ");
  values("--window", "L,R", pins.windows, parse_window,
         "Keys seen left and right of the diagonal; -1 is unbounded");
  values("--scale", "X", pins.scales, parse_number, "Of the logits (default: 1/sqrt(head size))");
  values("--softcap", "X", pins.softcaps, parse_softcap, "Logits become X * tanh(logit / X)");
  values("--dropout", "P", pins.dropouts, parse_rate, "The share of weights that are dropped");
  arguments.flag("--backward", pins.backward, "Check the gradients too");
  arguments.option(
      "--lse-base", "e|2", [&](Text text) { pins.lse_base_2 = parse_choice(text, {"e", "2"}) == 1; },
      "The base of the log-sum-exp");
  arguments.option(
      "--kv-head-order", "grouped|modulo",
      [&](Text text) { pins.kv_head_modulo = parse_choice(text, {"grouped", "modulo"}) == 1; },
      "Head h reads KV head h / group size (default), or h mod the number of KV heads");
  arguments.flag("--mask-inverted", pins.mask_inverted, "In a boolean mask, true hides a key");
}

void declare_layout(Arguments& arguments, std::optional<Layout>& layout) {
  arguments.option(
      "--layout", "bhsd|bshd|thd",
      [&](Text text) { layout = static_cast<Layout>(parse_choice(text, {"bhsd", "bshd", "thd"})); },
      "The order of the axes in files, and for a Python kernel");
}

void declare_files(Arguments& arguments, ReadOptions& options) {
  arguments.group("Files");
  declare_layout(arguments, options.layout);
  const auto add_names = [&](Text text) {
    for (const std::string& item : split(text, ',')) {
      const size_t equals = item.find('=');
      if (equals == std::string::npos || equals == 0 || equals + 1 == item.size()) {
        throw InputError(fmt::format("'{}' is not of the form q=NAME", item));
      }
      options.names[item.substr(0, equals)] = item.substr(equals + 1);
    }
  };
  arguments.option("--map", "q=NAME,..", add_names, "What the files call a tensor");
  arguments.option(
      "--precision", "DTYPE", [&](Text text) { options.precision = parse_float_dtype(text); },
      "The dtype that the kernel worked in, if the tensors were saved in a wider one");
}

void reject_sizes(const Pins& pins) {
  if (!pins.has_sizes()) return;
  throw InputError(
      "files have their own sizes and dtype, so --shape, --dtype and the like do not apply; "
      "--layout and --precision say how to read them");
}

}  // namespace attn
