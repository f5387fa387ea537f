#pragma once

#include "explore/space.hpp"
#include "probes/packing.hpp"

namespace attn {

/// Gives a problem its pinned values and its packing, and turns off what is not modelled with them.
void complete(Problem& problem, const Packing& packing, const Space& space, Random& random);
/// The probe's starting point, with normal values.
Trial trial_for(const Problem& problem, const Probe& probe, const Space& space, uint64_t seed);

/// An ordinary case for the probe to start from, with lengths around the edges of tiles. `most_work` bounds
/// its multiply-adds.
Trial draw_case(const Space& space, const Probe& probe, double most_work, Random& random);

}  // namespace attn
