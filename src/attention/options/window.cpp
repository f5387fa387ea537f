#include "attention/option.hpp"
#include "core/reject.hpp"

namespace attn {
namespace {

void refuse_lone_width(Given& given) {
  if (given.numbers.size() > 1) return;
  require(given.numbers.empty() || given.numbers[0] <= 0,
          "it is no pair, and libraries count a lone width in different ways; pass --window L,R");
  given.numbers = {-1, -1};
}

template <int64_t kLeft, int64_t kRight>
void edge(Problem& p, Recipe& /*recipe*/, Random& /*random*/) {
  p.window_left = kLeft;
  p.window_right = kRight;
}

}  // namespace

const Option kWindow{
    .name = "window",
    .spellings = "window_size sliding_window local_window_size",
    .members = {{ATTN_HELD_AND_PASSED(window_left), "window_size_left left_window_size"},
                {ATTN_HELD_AND_PASSED(window_right), "window_size_right right_window_size"}},
    .help = "Keys seen left and right of the diagonal; -1 is unbounded",
    .placeholder = "L,R",
    .prepare = refuse_lone_width,
    .check =
        [](const Problem& p) {
          require(p.window_left >= -1 && p.window_right >= -1,
                  "window bounds must be -1 or more, but are {} and {}", p.window_left, p.window_right);
        },
    .effect = Option::Effect::hides,
    .follows_diagonal = true,
    .lower =
        [](const Problem& p, Program& program) {
          if (p.window_left >= 0) program.band.left = std::min(program.band.left, p.window_left);
          if (p.window_right >= 0) program.band.right = std::min(program.band.right, p.window_right);
        },
    .feature = ATTN_WINDOW,
    .usual = [](Problem& p) { p.window_left = 31, p.window_right = p.causal ? 0 : 7; },
    .chance = 18,
    .draw =
        [](Problem& p, Random& random) {
          p.window_left = random.pick<int64_t>({1, 15, 32, 63, 64, 100, 128});
          p.window_right = p.causal ? 0 : random.pick<int64_t>({0, 7, 64});
        },
    .edges = {edge<0, 0>, edge<-1, 1>, edge<63, -1>, edge<64, 64>, edge<1 << 30, 0>},
    .mixes = true,
    .noun = "window",
    .trait = "window",
    .words = "a window",
    .describe =
        [](const Problem& p) {
          return p.windowed() ? fmt::format("window {},{}", p.window_left, p.window_right) : "";
        },
    .misreadings = {{"window-ignored", "without the window", ignoring<kWindow>}},
};

}  // namespace attn
