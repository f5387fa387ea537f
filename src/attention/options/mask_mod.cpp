// A user's mask function, and those that an audit draws. They repeat their tables, and so suit any sizes.
#include "attention/option.hpp"
#include "attention/options/misreadings.hpp"
#include "core/reject.hpp"

namespace attn {
namespace {

struct Indices {
  Term batch = Term::of(Op::batch), head = Term::of(Op::head), row = Term::of(Op::row),
       key = Term::of(Op::key);
  Term causal = key <= row;
};

Function documents(Random& random) {
  constexpr int64_t kPeriod = 256;
  std::vector<double> ids;
  for (int64_t id = 0; std::ssize(ids) < 2 * kPeriod; ++id)
    ids.insert(ids.end(), random.pick({1, 7, 16, 23, 32, 45, 64, 90}), static_cast<double>(id));
  ids.resize(2 * kPeriod);
  const auto table = std::make_shared<const Table>(DType::i32, std::vector<int64_t>{2, kPeriod}, ids);
  const Indices i;
  const auto document = [&](const Term& token) {
    return Term::lookup(table, {i.batch % 2, token % kPeriod}) + floor_divide(token, kPeriod) * kPeriod * 2;
  };
  const Term same = equal(document(i.row), document(i.key));
  return {random.percent(60) ? same & i.causal : same, "documents"};
}

Function prefix(Random& random) {
  std::vector<double> lengths(3);
  for (double& length : lengths) length = static_cast<double>(random.between(1, 150));
  const Indices i;
  return {i.causal | (i.key < Term::lookup({DType::i32, {3}, lengths}, {i.batch % 3})), "prefix"};
}

Function window_with_sink_tokens(Random& random) {
  const Indices i;
  const Term near = i.row - i.key <= random.pick({15, 32, 64});
  return {i.causal & (near | (i.key < random.pick({1, 4, 16}))), "window with sink tokens"};
}

Function block_sparse(Random& random) {
  constexpr int64_t kBlocks = 8;
  std::vector<double> kept(3 * kBlocks * kBlocks);
  for (double& block : kept) block = random.percent(40) ? 1 : 0;
  const Indices i;
  const int size = random.pick({16, 32, 64});
  const Term row = floor_divide(i.row, size);
  const Term key = floor_divide(i.key, size);
  const Term listed =
      Term::lookup({DType::boolean, {3, kBlocks, kBlocks}, kept}, {i.head % 3, row % kBlocks, key % kBlocks});
  return {listed | equal(row, key) | equal(key, 0), "block-sparse"};
}

/// Draft tokens, as in speculative decoding: each sees its ancestors, and all that came before its tree.
Function tree(Random& random) {
  constexpr int64_t kNodes = 32;
  std::vector<double> ancestors(kNodes * kNodes);
  for (int64_t node = 0; node < kNodes; ++node) {
    if (node > 0)
      std::copy_n(&ancestors[random.between(0, node - 1) * kNodes], kNodes, &ancestors[node * kNodes]);
    ancestors[node * kNodes + node] = 1;
  }
  const Indices i;
  const Term row = floor_divide(i.row, kNodes);
  const Term key = floor_divide(i.key, kNodes);
  const Term is_ancestor =
      Term::lookup({DType::boolean, {kNodes, kNodes}, ancestors}, {i.row % kNodes, i.key % kNodes});
  return {(key < row) | (equal(key, row) & is_ancestor), "tree"};
}

Function any_mask(Random& random) {
  return random.pick({documents, prefix, window_with_sink_tokens, block_sparse, tree})(random);
}

/// Each list has blocks of its own: all, some, few or none. The lists of a group's heads are the same.
Function listed_blocks(const Problem& p, Random& random) {
  constexpr int64_t kLists = 13;
  constexpr int64_t kBlocks = 23;
  std::vector<double> kept(kLists * kBlocks);
  for (int64_t list = 0; list < kLists; ++list) {
    const int chance = std::array{50, 15, 100, 30, 0, 70}.at(list % 6);
    for (int64_t block = 0; block < kBlocks; ++block)
      kept[list * kBlocks + block] = random.percent(chance) ? 1 : 0;
  }
  const Indices i;
  const Term list = floor_divide(i.row, p.list_rows) + i.batch * 3 + floor_divide(i.head, p.group_size()) * 5;
  return {Term::lookup({DType::boolean, {kLists, kBlocks}, kept},
                       {list % kLists, floor_divide(i.key, p.list_keys) % kBlocks}),
          "index lists"};
}

template <Function (*kDraw)(Random&)>
void draw_mask(Problem& p, Random& random) {
  p.mask_mod = p.list_rows > 0 && p.list_keys > 0 ? listed_blocks(p, random) : kDraw(random);
}

template <Function (*kDraw)(Random&)>
void edge(Problem& p, Recipe& /*recipe*/, Random& random) {
  draw_mask<kDraw>(p, random);
}

}  // namespace

const Option kMaskMod{
    .name = "mask_mod",
    .members = {{ATTN_HELD_AND_PASSED(mask_mod)}},
    .first_format = 2,
    .help = "A Python function (b, h, q_idx, kv_idx) that is true where a key is seen",
    .placeholder = "FILE:FN",
    .check =
        [](const Problem& p) {
          require(!p.mask_mod ||
                      ((*p.mask_mod.term)->dtype == DType::boolean && !(*p.mask_mod.term)->follows_score),
                  "a mask function must give a boolean, from the indices alone");
        },
    .effect = Option::Effect::hides,
    .lower = [](const Problem& p, Program& program) { program.hide_unless(program.applied(p.mask_mod)); },
    .feature = ATTN_MASK_MOD,
    .calls_for_feature = [](const Problem& p) { return p.mask_mod && !p.block_lists; },
    .usual =
        [](Problem& p) {
          Random random(0);
          draw_mask<documents>(p, random);
        },
    .chance = 15,
    .draw = [](Problem& p, Random& random) { draw_mask<any_mask>(p, random); },
    .edges = {edge<prefix>, edge<window_with_sink_tokens>, edge<block_sparse>, edge<tree>},
    .noun = "mask_mod",
    .trait = "mask-mod",
    .words = "a mask function",
    .describe = [](const Problem& p) { return p.mask_mod ? "mask_mod " + p.mask_mod.name : ""; },
    .misreadings = with_renumberings<&Problem::mask_mod>(
        {{"mask-mod-ignored", "without the mask function", ignoring<kMaskMod>}}),
};

}  // namespace attn
