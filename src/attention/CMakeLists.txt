file(GLOB sources CONFIGURE_DEPENDS *.cpp options/*.cpp)
attn_layer(attention COLD SOURCES ${sources} USES attn_core)
set_source_files_properties(host_program.cpp PROPERTIES COMPILE_OPTIONS -O3)
