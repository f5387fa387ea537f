// The partial results that a kernel merges. Each is computed in fp64 and rounded once, so whatever is wrong
// is the merge's.
#include "attention/slots.hpp"
#include "reference/reference.hpp"
#include "stage/forms/forms.hpp"

namespace attn {

void make_parts(Forms::Maker& maker) {
  const Problem& problem = maker.problem;
  const int64_t entries = problem.shape_of(Role::out)[kBatch];
  Tensors parts;
  const auto add = [&](const char* name, Role role, const AttnTensor* AttnCall::* member) {
    Dims size = problem.shape_of(role);
    size[kBatch] *= problem.merge_parts;
    parts[role] = maker.add(name, Role::q, problem.dtype_of(role), size, role);
    maker.pass(member, parts[role]);
  };
  add("part_out", Role::out, &AttnCall::part_out);
  add("part_lse", Role::lse, &AttnCall::part_lse);
  for (int64_t part = 0; part < problem.merge_parts; ++part) {
    const Reference reference = compute_reference(
        maker.device, problem, maker.staged, ErrorModel::standard(problem), [&](Program& program) {
          program.hide_unless(Term(first_key_of_part(part)) <= program.key);
          if (part + 1 < problem.merge_parts) program.hide_unless(program.key < first_key_of_part(part + 1));
        });
    for (const Role role : {Role::out, Role::lse})
      maker.device.copy(parts[role].slice(kBatch, part * entries, entries), reference.expected[role].value);
  }
  maker.before_each_call([](AttnCall& call) { call.q = call.k = call.v = nullptr; });
}

}  // namespace attn
