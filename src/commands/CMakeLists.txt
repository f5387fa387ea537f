attn_layer(commands COLD
  SOURCES audit.cpp calling.cpp check.cpp exercise.cpp foresight.cpp investigator.cpp race_tools.cpp saved.cpp
          scripts.cpp session.cpp sweep.cpp task.cpp
  USES attn_trial attn_explore attn_report attn_runner attn_triage
  PRIVATE attn_sanitizer spdlog::spdlog)
