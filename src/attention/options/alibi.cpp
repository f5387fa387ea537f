#include "attention/option.hpp"

namespace attn {
namespace {

void add_distance(const Problem& p, Program& program, int factor) {
  const Term slope = Term::input(Role::alibi_slopes, DType::f32);
  const Term distance = Term::of(Op::abs, {program.diagonal - program.key});
  // FlashAttention adds slope * key, which rounds at the size of the longest distance.
  const double rounding = 0x1p-22 * static_cast<double>(std::max(p.q_len, p.kv_len));
  program.score = program.score + Term::of(Op::blur, {slope * (distance * factor), slope * rounding});
}

}  // namespace

const Option kAlibi{
    .name = "alibi",
    .members = {{ATTN_HELD(alibi)}},
    .tensor = Role::alibi_slopes,
    .effect = Option::Effect::adds,
    .follows_diagonal = true,
    .lower = [](const Problem& p, Program& program) { add_distance(p, program, -1); },
    .feature = ATTN_ALIBI,
    .usual = [](Problem& p) { p.alibi = true; },
    .chance = 8,
    .noun = "ALiBi",
    .trait = "alibi",
    .words = "ALiBi",
    .describe = [](const Problem& p) -> std::string { return p.alibi ? "ALiBi" : ""; },
    .misreadings = {{"alibi-ignored", "without ALiBi", ignoring<kAlibi>},
                    {"alibi-sign", "in which ALiBi rewards distance: its sign is wrong",
                     [](Problem& p, Edit& edit) {
                       edit = [p](Program& program) { add_distance(p, program, 2); };
                       return true;
                     }}},
};

}  // namespace attn
