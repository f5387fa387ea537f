// Another convention, or an option that is ignored or slightly misread.
#include <fmt/format.h>

#include "diagnose/causes.hpp"

namespace attn::diagnosis {
namespace {

void swap_heads_and_rows(Reading& r) {
  Problem& p = r.problem;
  for (const Role role :
       {Role::q, Role::k, Role::v, Role::dout, Role::out, Role::lse, Role::dq, Role::dk, Role::dv}) {
    // LSE is (batch, head, row) in both layouts, so it is in place already if its shape allows that.
    if (role == Role::lse && p.heads == p.q_len) continue;
    std::swap(r.tensors[role].size[kHead], r.tensors[role].size[kRow]);
    std::swap(r.tensors[role].stride[kHead], r.tensors[role].stride[kRow]);
  }
  std::swap(p.heads, p.q_len);
  std::swap(p.kv_heads, p.kv_len);
  r.model = ErrorModel::standard(p);
}

/// The focus means nothing in the other layout, so the last rows of its first head screen the reading.
void try_swapped_layout(Refit& refit) {
  const Problem& p = refit.problem();
  const bool per_head_inputs = std::ranges::any_of(
      kRoles, [&](Role role) { return p.uses(role) && !has_query_rows(role) && !has_key_rows(role); });
  if (p.ragged() || per_head_inputs || p.kv_len == 0 || p.q_len % p.kv_len != 0) return;
  if (!refit.is_wrong(Role::out) || refit.comparisons()[Role::out]->worst.ratio < 4) return;
  for (const bool causal : {p.causal, true}) {
    Reading swapped = refit.given();
    swap_heads_and_rows(swapped);
    swapped.problem.causal = causal;
    Reading sample = swapped;
    sample.keep_results({Role::out});
    sample.keep_sequence(0);
    sample.keep_head(0);
    sample.keep_rows(0, std::min<int64_t>(sample.problem.q_len, 8));
    if (compare_results(sample)[Role::out]->worst.ratio > 1) continue;
    const bool added = causal != p.causal;
    refit.offer_unscreened(
        {Cause::swapped_layout, matches("with the head and row axes swapped") + (added ? ", and causal" : ""),
         added ? "--layout bshd --causal" : "--layout bshd"},
        std::move(swapped));
  }
}

void try_bias(Refit& refit) {
  const Problem& p = refit.problem();
  const TensorView& bias = refit.given().tensors[Role::bias];
  const bool boolean = p.bias == DType::boolean;
  const std::string noun = boolean ? "mask" : "bias";
  if (boolean) {
    refit.offer(
        {Cause::inverted_mask,
         matches(fmt::format("with the mask inverted: true {} a key", p.mask_inverted ? "keeps" : "hides")),
         p.mask_inverted ? "--no-mask-inverted" : "--mask-inverted"},
        [](Reading& r) { r.problem.mask_inverted = !r.problem.mask_inverted; });
  }
  for (const int axis : {kHead, kBatch}) {
    if (bias.size[axis] == 1 || bias.stride[axis] == 0) continue;
    const char* unit = axis == kHead ? "head" : "batch entry";
    refit.offer(
        {Cause::bias_shared, matches(fmt::format("in which every {0} has the {1} of the first", unit, noun))},
        [axis](Reading& r) { r.tensors[Role::bias].stride[axis] = 0; });
  }
  if (p.q_len == p.kv_len) {
    refit.offer({Cause::bias_transposed, matches("with the " + noun + " transposed")}, [](Reading& r) {
      std::swap(r.tensors[Role::bias].stride[kRow], r.tensors[Role::bias].stride[kColumn]);
    });
  }
  if (boolean) return;
  const auto try_factor = [&](const char* why, double factor) {
    refit.offer({Cause::bias_scaled, matches(fmt::format("with the bias times {:.4g}: {}", factor, why))},
                [factor](Reading& r) {
                  r.late_change = [factor](Reading& part) { part.multiply(Role::bias, DType::f32, factor); };
                });
  };
  if (p.softmax_scale() > 0) try_factor("it is added before the scale", p.softmax_scale());
  try_factor("it is not multiplied by log2(e) as the scores are", M_LN2);
}

void try_misreadings(Refit& refit) {
  for (const Option* option : kOptions) {
    if (!option->is_on(refit.problem())) continue;
    for (const Misreading& misreading : option->misreadings) {
      Problem problem = refit.problem();
      Edit edit;
      if (!misreading.apply(problem, edit)) continue;
      refit.offer({parse_cause(misreading.cause).value(), matches(misreading.how)}, [&](Reading& r) {
        r.problem = problem;
        if (edit) r.add_edit(edit);
      });
    }
  }
}

void try_descales(Refit& refit) {
  for (const int axis : {kHead, kBatch}) {
    const char* unit = axis == kHead ? "KV head" : "batch entry";
    refit.offer({Cause::descale_shared,
                 matches(fmt::format("in which every {} has the descale factors of the first", unit))},
                [&](Reading& r) {
                  for (const Role role : kDescales) r.tensors[role].stride[axis] = 0;
                });
  }
  // As a power of the factor that is stored.
  const auto offer_power = [&](const Diagnosis& cause, std::span<const Role> roles, double power) {
    refit.offer(cause, [=](Reading& r) {
      for (const Role role : roles)
        r.map(role, DType::f32, [power](const Dims&, double factor) { return std::pow(factor, power); });
    });
  };
  offer_power({Cause::descale_ignored, matches("without the descale factors")}, kDescales, 0);
  offer_power({Cause::descale_twice, matches("with each descale factor applied twice")}, kDescales, 2);
  for (const Role& role : kDescales) {
    if (!refit.problem().uses(role)) continue;
    offer_power({Cause::descale_ignored, matches(fmt::format("without {}", name_of(role)))}, {&role, 1}, 0);
    offer_power({Cause::descale_twice, matches(fmt::format("with {} applied twice", name_of(role)))},
                {&role, 1}, 2);
  }
  refit.offer({Cause::descales_swapped, matches("with the descale factors of K and V swapped")},
              [](Reading& r) { std::swap(r.tensors[Role::k_descale], r.tensors[Role::v_descale]); });
}

void try_head_mapping(Refit& refit) {
  const Problem& p = refit.problem();
  if (p.group_size() == 1) return;
  if (p.kv_heads > 1) {
    std::array orders{fmt::format("h mod {}", p.kv_heads), fmt::format("h / {}", p.group_size())};
    if (p.kv_head_modulo) std::swap(orders[0], orders[1]);
    refit.offer({Cause::head_mapping,
                 matches(fmt::format("in which head h reads KV head {}, not {}", orders[0], orders[1])),
                 p.kv_head_modulo ? "--kv-head-order grouped" : "--kv-head-order modulo"},
                [](Reading& r) { r.problem.kv_head_modulo = !r.problem.kv_head_modulo; });
  }
  if (!has_key_rows(refit.focus().role())) return;
  for (const int64_t member : {p.group_size() - 1, int64_t{0}}) {
    refit.offer({Cause::group_not_summed,
                 fmt::format("dk and dv match those of the {} head of each group alone: they are not summed "
                             "over the group",
                             member == 0 ? "first" : "last")},
                [&](Reading& r) {
                  r.keep_results({Role::dk, Role::dv});
                  r.keep_query_heads(member * p.group_step(), p.first_head_of(1), p.kv_heads);
                });
  }
}

}  // namespace

std::vector<std::pair<Diagnosis, Change>> other_causal_readings(const Problem& problem) {
  std::vector<std::pair<Diagnosis, Change>> readings;
  const auto add = [&](Cause key, const std::string& how, const std::string& flags, bool causal,
                       Align align) {
    readings.emplace_back(Diagnosis{key, matches(how), flags}, [causal, align](Reading& r) {
      r.problem.causal = causal;
      r.problem.align = align;
    });
  };
  const Align other = problem.align == Align::top_left ? Align::bottom_right : Align::top_left;
  const std::string other_name = other == Align::top_left ? "top-left" : "bottom-right";
  if (problem.alignment_matters()) {
    add(Cause::other_alignment, "with the diagonal aligned " + other_name, "--align " + other_name,
        problem.causal, other);
  }
  if (problem.causal) {
    add(Cause::not_causal, "without the causal mask", "--no-causal", false, problem.align);
    return readings;
  }
  add(Cause::causal, "with a causal mask", "--causal", true, problem.align);
  Problem causal = problem;
  causal.causal = true;
  if (causal.alignment_matters()) {
    add(Cause::causal, "with a causal mask aligned " + other_name, "--causal --align " + other_name, true,
        other);
  }
  return readings;
}

void try_conventions(Refit& refit) {
  const Problem& p = refit.problem();
  const std::string base = p.lse_base_2 ? "e" : "2";
  const auto flip_base = [](Reading& r) { r.problem.lse_base_2 = !r.problem.lse_base_2; };
  if (refit.focus().role() == Role::lse) {
    refit.offer({Cause::lse_base, "lse is in base " + base, "--lse-base " + base}, flip_base);
  }
  for (const auto& reading : other_causal_readings(p)) {
    const Diagnosis& cause = reading.first;
    refit.offer(cause, reading.second);
    if (!refit.is_wrong(Role::lse) || cause.cause != Cause::causal) continue;
    refit.offer({cause.cause, cause.text + ", and lse in base " + base, cause.flags + " --lse-base " + base},
                [&](Reading& r) {
                  reading.second(r);
                  flip_base(r);
                });
  }
  if (refit.open()) try_swapped_layout(refit);
}

void try_options(Refit& refit) {
  const Problem& p = refit.problem();
  if (p.bias) try_bias(refit);
  try_misreadings(refit);
  if (p.is_quantised()) try_descales(refit);
  try_head_mapping(refit);
}

void try_band_edges(Refit& refit) {
  const Problem& p = refit.problem();
  const auto lose_diagonal = [](Reading& r) { r.lose_keys({0, 1}, true); };
  if (p.causal) {
    refit.offer({Cause::causal_off_by_one, matches("in which each row also sees the key after its diagonal")},
                [](Reading& r) {
                  r.problem.causal = false;
                  r.problem.window_right = 1;
                });
  }
  const std::array<int64_t, 2> window{p.window_left, p.causal ? -1 : p.window_right};
  for (const auto& [left, right] : {std::pair(-1, 0), {1, 0}, {0, -1}, {0, 1}, {-1, -1}, {1, 1}}) {
    if ((left != 0 && window[0] < 0) || (right != 0 && window[1] < 0)) continue;
    const char* side = right == 0 ? "the left" : (left == 0 ? "the right" : "each side");
    refit.offer(
        {Cause::window_off_by_one, matches(fmt::format("with a window one key {} on {}",
                                                       left + right < 0 ? "shorter" : "longer", side))},
        [&, left = left, right = right](Reading& r) {
          // A bound of 0 has no shorter one: it loses the diagonal.
          const auto move = [&](int64_t& bound, int by) {
            bound + by < 0 && by < 0 ? lose_diagonal(r) : void(bound += by);
          };
          move(r.problem.window_left, left);
          move(r.problem.window_right, right);
        });
  }
  if (p.causal) {
    refit.offer({Cause::causal_off_by_one, matches("in which no row sees the key on its diagonal")},
                lose_diagonal);
  }
}

}  // namespace attn::diagnosis
