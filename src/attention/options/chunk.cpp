// Chunked attention: a row sees only the chunk of keys in which its diagonal lies.
#include "attention/option.hpp"
#include "core/reject.hpp"

namespace attn {
namespace {

void keep_to_chunk(int64_t size, const Term& place, Program& program) {
  program.hide_unless(equal(floor_divide(place, size), floor_divide(program.key, size)));
}

bool counting_rows(Problem& p, Edit& edit) {
  edit = [size = p.chunk](Program& program) { keep_to_chunk(size, program.row, program); };
  p.chunk = 0;
  return true;
}

template <int64_t kSize>
void edge(Problem& p, Recipe& /*recipe*/, Random& /*random*/) {
  p.chunk = kSize;
}

}  // namespace

const Option kChunk{
    .name = "chunk",
    .spellings = "attention_chunk attention_chunk_size",
    .members = {{ATTN_HELD_AND_PASSED(chunk)}},
    .first_format = 2,
    .help = "A query sees only the chunk of so many keys in which its diagonal lies",
    .placeholder = "N",
    .check =
        [](const Problem& p) {
          require(p.chunk >= 0 && p.chunk <= INT32_MAX, "a chunk must have 0 to 2^31 - 1 keys, but has {}",
                  p.chunk);
        },
    .effect = Option::Effect::hides,
    .follows_diagonal = true,
    .lower = [](const Problem& p, Program& program) { keep_to_chunk(p.chunk, program.diagonal, program); },
    .feature = ATTN_CHUNK,
    .usual = [](Problem& p) { p.chunk = 48; },
    .chance = 8,
    .draw = [](Problem& p, Random& random) { p.chunk = random.pick<int64_t>({7, 32, 48, 64, 100, 128}); },
    .edges = {edge<1>, edge<1 << 30>},
    .noun = "chunk",
    .trait = "chunk",
    .words = "chunks",
    .describe = [](const Problem& p) { return p.chunk > 0 ? fmt::format("chunks of {}", p.chunk) : ""; },
    .misreadings = {{"chunk-ignored", "without the chunks", ignoring<kChunk>},
                    {"chunk-by-row", "in which a query's chunk is that of its row, not of its diagonal",
                     counting_rows}},
};

}  // namespace attn
