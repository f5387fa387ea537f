attn_layer(core
  SOURCES case.cpp cause.cpp dtype.cpp finding.cpp json.cpp problem.cpp report.cpp slots.cpp tensor.cpp text.cpp
          trial.cpp trial_json.cpp
  USES fmt::fmt nlohmann_json::nlohmann_json)
target_compile_definitions(attn_core PUBLIC ATTN_CHECK_VERSION="${PROJECT_VERSION}")
