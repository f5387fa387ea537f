attn_layer(core SOURCES tensor.cpp text.cpp USES fmt::fmt nlohmann_json::nlohmann_json)
target_compile_definitions(attn_core PUBLIC ATTN_CHECK_VERSION="${PROJECT_VERSION}")
