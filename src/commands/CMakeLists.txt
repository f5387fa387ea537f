attn_layer(commands
  SOURCES audit.cpp check.cpp conventions.cpp failure.cpp generate.cpp investigator.cpp pins.cpp
          saved.cpp shrink.cpp survey.cpp sweep.cpp traits.cpp triage.cpp
  USES attn_core attn_probes
  PRIVATE spdlog::spdlog)
