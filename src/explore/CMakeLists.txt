attn_layer(explore COLD
  SOURCES cases.cpp conventions.cpp generate.cpp pins.cpp plan.cpp questions.cpp survey.cpp tally.cpp
  USES attn_trial attn_probes)
