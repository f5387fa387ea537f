// Where the diagonal lies: at one of two alignments, or at a stated key.
#include "attention/option.hpp"
#include "core/reject.hpp"

namespace attn {
namespace {

constexpr int64_t kFarthest = int64_t{1} << 31;

void move_to(Problem& p, int64_t key) {
  p.causal = p.causal || !any_is_on(p, &Option::follows_diagonal);
  p.diagonal = key;
}

}  // namespace

const Option kAlign{
    .name = "align",
    .members = {{ATTN_HELD(align), offsetof(AttnCall, bottom_right)}},
    .help = "Where the diagonal lies when the lengths differ",
    .choices = {"top-left upper-left", "bottom-right lower-right"},
    .lower = [](const Problem&, Program& program) { program.band.diagonal = 0; },
    .describe = [](const Problem& p) -> std::string {
      if (!p.alignment_matters()) return "";
      return p.align == Align::top_left ? "(top-left)" : "(bottom-right)";
    },
};

const Option kDiagonal{
    .name = "diagonal",
    .spellings = "q_offset causal_offset",
    .members = {{ATTN_HELD_AND_PASSED(diagonal)}},
    .first_format = 2,
    .help = "The key on the diagonal of row 0, where that is at neither alignment",
    .placeholder = "N",
    .check =
        [](const Problem& p) {
          const int64_t key = p.diagonal.value_or(0);
          require(key >= -kFarthest && key <= kFarthest,
                  "the diagonal must lie within 2^31 of key 0, but is {}", key);
        },
    .lower = [](const Problem& p, Program& program) { program.band.diagonal = p.diagonal; },
    .feature = ATTN_DIAGONAL,
    .usual = [](Problem& p) { move_to(p, 5); },
    .chance = 8,
    .draw = [](Problem& p, Random& random) { move_to(p, random.between(0, p.kv_len)); },
    .edges = {[](Problem& p, Recipe&, Random& random) { move_to(p, -random.pick({1, 17, 64})); },
              [](Problem& p, Recipe&, Random&) { move_to(p, p.kv_len + 3); }},
    .noun = "diagonal",
    .trait = "stated-diagonal",
    .words = "a stated diagonal",
    .describe = [](const Problem& p) { return p.diagonal ? fmt::format("diagonal {}", *p.diagonal) : ""; },
    .misreadings = {{"diagonal-ignored", "without the stated diagonal", ignoring<kDiagonal>},
                    {"diagonal-ignored", "without the stated diagonal",
                     [](Problem& p, Edit&) { return p.diagonal = 0, true; }},
                    {"diagonal-sign", "in which the diagonal moves the other way",
                     [](Problem& p, Edit&) { return p.diagonal = -p.diagonal.value(), true; }}},
};

}  // namespace attn
