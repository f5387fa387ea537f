#pragma once

#include "probes/probe.hpp"

namespace attn {

// One for each file in this folder.
Probe batch_probe();
Probe bounds_probe();
Probe calls_probe();
Probe dropout_probe();
Probe empty_probe();
Probe far_probe();
Probe history_probe();
Probe large_probe();
Probe layout_probe();
Probe limits_probe();
Probe mask_probe();
Probe options_probe();
Probe pages_probe();
Probe poison_probe();
Probe queries_probe();
Probe race_probe();
Probe sizes_probe();
Probe stream_probe();
Probe values_probe();

/// With generated inputs and a batch that fills a large GPU for several waves, unless the trial does so
/// already.
Trial on_a_full_card(const Trial& trial, const Abilities& abilities);
/// The warning for a result that differs between runs, all of them right.
Finding drift_finding(Role role, int64_t differing, int64_t reruns);

}  // namespace attn
