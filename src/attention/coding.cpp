#include "attention/coding.hpp"

#include <algorithm>
#include <charconv>

#include "core/reject.hpp"
#include "core/text.hpp"

namespace attn {
namespace {

using Codes = Coding::Codes;
using Scope = Coding::Scope;

constexpr std::string_view kInt8 = "int8";
constexpr std::array<std::string_view, 3> kScopeNames{"tensor", "head", "token"};

std::vector<std::string> type_names() {
  std::vector<std::string> names;
  for (const Format& format : all_formats()) {
    if (format.is_scaled) names.emplace_back(bits_name_of(format.dtype));
  }
  names.emplace_back(kInt8);
  for (const BlockFormat& format : block_formats()) names.emplace_back(format.name);
  return names;
}

double nearest_code(const Coding& coding, double value) {
  if (const std::optional<DType> dtype = coding.fp8)
    return round_to(*dtype, std::clamp(value, -largest_finite(*dtype), largest_finite(*dtype)));
  if (coding.codes == Codes::int8) return std::nearbyint(std::clamp(value, -128.0, 127.0));
  const double size = std::min(std::abs(value), 6.0);
  const double step = size < 2 ? 0.5 : (size < 4 ? 1 : 2);
  return std::copysign(std::nearbyint(size / step) * step, value);
}

}  // namespace

double Coding::scale_at(Role role, const Dims& at) const {
  int64_t turn = role == Role::k ? 1 : 6;
  if (scope >= Scope::head) turn += 5 * at[kHead];
  if (scope >= Scope::token) turn += 7 * at[kBatch] + at[kRow];
  if (scope == Scope::block) turn += 11 * (at[kColumn] / block);
  // The largest code then stands for 1 to 14, so that normal values use all codes.
  constexpr std::array kLeastExponents{-6, -8, -3};
  return std::ldexp(powers_of_two ? 1 : 1 + static_cast<double>(turn % 4) / 4,
                    kLeastExponents.at(static_cast<size_t>(codes)) + static_cast<int>(turn % 3));
}

double Coding::stored(double value, double scale, DType dtype) const {
  double code = nearest_code(*this, value / scale);
  // An int8 code may have to give up its low bits, and a tiny float all.
  for (double step = 2; std::isfinite(code) && round_to(dtype, code * scale) != code * scale; step *= 2)
    code = std::trunc(code / step) * step;
  return code * scale;
}

uint8_t Coding::code_of(double value, double scale) const {
  const double code = nearest_code(*this, std::isnan(value) && !fp8 ? HUGE_VAL : value / scale);
  if (codes == Codes::int8) return static_cast<uint8_t>(static_cast<int8_t>(code));
  uint8_t bits = 0;
  if (fp8) {
    store(&bits, *fp8, 0, code);
    return bits;
  }
  const double size = std::abs(code);
  return static_cast<uint8_t>(std::min({2 * size, size + 2, size / 2 + 4}) + (code < 0 ? 8 : 0));
}

std::vector<std::string> usual_codings() {
  std::vector<std::string> names{"int8:token"};
  for (const BlockFormat& format : block_formats()) names.emplace_back(format.name);
  for (const char* text : {"int8:head", "int8:32", "fp8:tensor", "fp8:token"})
    names.push_back(cache_format_named(text));
  return names;
}

void use_coding(Problem& problem, const std::string& format) {
  const int64_t block = std::max<int64_t>(parse_coding(format).value().block, 1);
  problem.kv_dtype = format;
  problem.set_head_sizes(round_up(problem.head_dim, block), round_up(problem.v_dim, block));
  problem.backward = problem.append = false;
}

std::optional<Coding> parse_coding(std::string_view text) {
  for (const auto& [name, codes, block, scales] : block_formats()) {
    if (text == name)
      return Coding{codes ? Codes::fp8 : Codes::e2m1, Scope::block, block, !scales, codes, scales};
  }
  const size_t colon = text.find(':');
  std::string_view type = text.substr(0, colon);
  type = type.substr(type.rfind('.') + 1);
  const std::optional<DType> dtype = parse_dtype(type);
  require(type == kInt8 || (dtype && is_scaled(*dtype)), "'{:.40}' is none of {}", type,
          listed(type_names()));
  Coding coding{.codes = dtype ? Codes::fp8 : Codes::int8, .scope = Scope::token, .fp8 = dtype};
  if (colon == std::string_view::npos) return dtype ? std::nullopt : std::optional(coding);

  const std::string_view scope = text.substr(colon + 1);
  coding.scope = static_cast<Scope>(std::ranges::find(kScopeNames, scope) - kScopeNames.begin());
  if (coding.scope != Scope::block) return coding;
  const auto [end, error] = std::from_chars(scope.begin(), scope.end(), coding.block);
  require(error == std::errc{} && end == scope.end() && coding.block >= 2 && coding.block <= kMaxHeadDim,
          "a scale is for each tensor, head or token, or for 2 to {} columns, but not '{:.40}'", kMaxHeadDim,
          scope);
  return coding;
}

std::string cache_format_named(std::string_view text) {
  const std::optional<Coding> coding = parse_coding(text);
  if (!coding) return std::string(name_of(parse_dtype(text.substr(text.rfind('.') + 1)).value()));
  if (coding->powers_of_two || coding->codes == Codes::e2m1) return std::string(text);
  return fmt::format("{}:{}", coding->fp8 ? bits_name_of(*coding->fp8) : kInt8,
                     coding->scope == Scope::block
                         ? std::to_string(coding->block)
                         : std::string(kScopeNames.at(static_cast<size_t>(coding->scope))));
}

}  // namespace attn
