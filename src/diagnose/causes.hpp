#pragma once

// Each of these offers the readings of one family of causes.

#include "attention/option.hpp"
#include "diagnose/refit.hpp"

namespace attn::diagnosis {

/// Roundings that cannot be repeated, those of P and of the result, leave part of the error.
inline constexpr double kShareOfOtherRoundings = 0.75;

/// "the result matches attention " + how
inline std::string matches(std::string_view how) {
  return std::string("the result matches attention ").append(how);
}

/// A few weights suit some scale or limit, whatever made them.
inline bool has_few_weights(const Problem& p) { return p.batch * p.heads * p.q_len * (p.kv_len - 1) < 16; }

/// Readings that differ from the given one in causality or alignment alone, with the flags that select them.
std::vector<std::pair<Diagnosis, Change>> other_causal_readings(const Problem& problem);

void try_conventions(Refit& refit);
void try_options(Refit& refit);
void try_codes(Refit& refit);
void try_lists(Refit& refit);
void try_storage(Refit& refit);
void try_tile_edges(Refit& refit);
void try_band_edges(Refit& refit);
void try_scales(Refit& refit);
void try_score_factor(Refit& refit);
void try_lost_keys(Refit& refit);
void try_factors(Refit& refit);
void try_finite_logits(Refit& refit);
/// The right values of the focus's result, in other places or with other factors. The others do not count.
std::optional<Diagnosis> find_pattern(const Refit& refit);
void try_rounded_operands(Refit& refit);
/// Operands in 8 bits, where the problem's have more. That is no shortcut, but a fault.
void try_narrow_operands(Refit& refit);
/// Q or P in the dtype of an fp8 cache. It goes by the error's size and spread.
void try_narrow_products(Refit& refit);
void try_truncation(Refit& refit);
/// These explain no error value for value, so they come only when nothing else fits.
void try_wider_allowances(Refit& refit);
/// One of those.
void try_rounded_dp(Refit& refit);

}  // namespace attn::diagnosis
