attn_layer(commands COLD
  SOURCES audit.cpp calling.cpp check.cpp exercise.cpp foresight.cpp investigator.cpp saved.cpp scripts.cpp
          session.cpp sweep.cpp task.cpp
  USES attn_trial attn_explore attn_report attn_runner attn_triage
  PRIVATE spdlog::spdlog)
