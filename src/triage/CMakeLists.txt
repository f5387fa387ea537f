attn_layer(triage COLD
  SOURCES briefing.cpp casebook.cpp causes.cpp confirm.cpp failure.cpp folding.cpp isolate.cpp lab.cpp naming.cpp
          races.cpp resize.cpp shrink.cpp study.cpp traits.cpp
  USES attn_trial attn_probes attn_explore attn_report
  PRIVATE spdlog::spdlog)
