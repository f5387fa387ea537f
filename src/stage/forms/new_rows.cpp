// Takes the rows that a call appends out of the staged cache, which the kernel must make whole again.
#include <numeric>

#include "attention/slots.hpp"
#include "stage/forms/forms.hpp"

namespace attn {

void make_new_rows(Forms::Maker& maker) {
  const Problem& problem = maker.problem;
  const std::vector<NewRun> runs = new_runs(problem);
  const Dims queries = problem.shape_of(Role::q);
  const auto take_out = [&](const char* name, Role role) {
    const TensorView cache = maker.staged[role];
    const TensorView rows =
        maker.add(name, Role::q, cache.dtype,
                  {queries[kBatch], problem.kv_heads, queries[kRow], cache.size[kColumn]}, Role::q);
    maker.device.fill_elements(rows, kNanPoison);
    for (const NewRun& run : runs) maker.device.copy(run.given.of(rows), run.cached.of(cache));
    if (maker.abilities.limits.read_only_cache) return rows;
    maker.before_each_call([&device = maker.device, runs, cache](AttnCall&) {
      for (const NewRun& run : runs) device.fill_elements(run.cached.of(cache), kNanPoison);
    });
    return rows;
  };
  const TensorView keys = take_out("k_new", Role::k);
  maker.pass(&AttnCall::k_new, keys);
  maker.pass(&AttnCall::v_new,
             problem.latent > 0 ? keys.slice(kColumn, 0, problem.latent) : take_out("v_new", Role::v));

  std::vector<int32_t> slots(queries[kBatch] * queries[kRow], -1);
  for (const auto& [given, cached] : runs) {
    const auto first = slots.begin() + given.batch * queries[kRow] + given.row;
    std::iota(first, first + given.rows, cached.batch * maker.staged[Role::k].size[kRow] + cached.row);
  }
  maker.pass(&AttnCall::new_slots,
             maker.add_table("new_slots", {queries[kBatch], 1, queries[kRow], 1}, std::move(slots)));
}

}  // namespace attn
