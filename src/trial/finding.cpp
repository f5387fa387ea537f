#include "trial/finding.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/distribution.hpp"

namespace attn {
namespace {

constexpr std::array<std::string_view, kCodeCount> kCodeNames{"non-finite-input",
                                                              "non-finite-output",
                                                              "mismatch",
                                                              "wrong-mask",
                                                              "out-of-bounds",
                                                              "misaligned",
                                                              "index-overflow",
                                                              "unwritten-output",
                                                              "stale-read",
                                                              "input-modified",
                                                              "invalid-output",
                                                              "layout-dependent",
                                                              "race",
                                                              "unrepeatable",
                                                              "stream-order",
                                                              "history-dependent",
                                                              "bad-dropout",
                                                              "launch-failed",
                                                              "hang",
                                                              "crash",
                                                              "exception",
                                                              "nan-swallowed",
                                                              "refused",
                                                              "barrier-error",
                                                              "program-failed",
                                                              "suspect",
                                                              "low-precision",
                                                              "nondeterministic",
                                                              "batch-variant",
                                                              "query-variant",
                                                              "masked-nan",
                                                              "missing-gradient",
                                                              "inputs-differ",
                                                              "leak",
                                                              "scaled-overflow"};

}  // namespace

std::string_view name_of(Code code) { return kCodeNames.at(static_cast<size_t>(code)); }

std::optional<Code> parse_code(std::string_view name) {
  const auto* found = std::ranges::find(kCodeNames, name);
  if (found == kCodeNames.end()) return std::nullopt;
  return static_cast<Code>(found - kCodeNames.begin());
}

void Finding::name_cause(Cause fitted, std::string text) {
  fit = fitted;
  cause = std::move(text);
  key = kAnyTensor + std::string(name_of(fitted));
}

void Finding::advise(const std::string& flags) {
  if (!flags.empty()) cause += "; if that is meant, pass " + flags;
}

std::string Finding::id() const {
  uint64_t hash = 0;
  const std::string subject = key.starts_with(kAnyTensor) ? "" : tensor;
  for (const char letter : subject + '\n' + key) hash = mix(hash, static_cast<uint8_t>(letter));
  return fmt::format("{}-{:08x}", name_of(code), hash >> 32);
}

}  // namespace attn
