attn_layer(judge
  SOURCES assess.cpp cache.cpp difference.cpp dropout.cpp dump.cpp evidence.cpp independence.cpp instrument.cpp lse.cpp mask.cpp
          mean.cpp merges.cpp other_results.cpp parts.cpp race_histogram.cpp readout.cpp reruns.cpp scan.cpp
          screened.cpp stored.cpp verdict.cpp
  USES attn_trial attn_delays attn_stage attn_reference attn_screen attn_diagnose attn_repro)
