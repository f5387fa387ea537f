find_package(CLI11 REQUIRED)

# CLI11 is slow to optimise. This is linked after the layers that every trial goes through: the linker keeps the
# first copy of each template, and they would get this one's strings and vectors.
attn_layer(arguments SOURCES arguments.cpp PRIVATE attn_core CLI11::CLI11)
set_source_files_properties(arguments.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

add_library(attn_check SHARED
  audit.cpp
  capture.cpp
  check.cpp
  diff.cpp
  entry.cpp
  explain.cpp
  input_flags.cpp
  kernel_flags.cpp
  kernels.cpp
  merge.cpp
  output.cpp
  sanitize.cpp
  sweep.cpp
  tracing.cpp
)
target_link_libraries(attn_check PRIVATE
  attn_capture
  attn_commands
  attn_sanitizer
  attn_runner
  attn_judge
  attn_report
  attn_explore
  attn_trial
  attn_attention
  spdlog::spdlog
  attn_arguments
)
# It is loaded into users' processes, where its cudart must not stand in for theirs.
target_link_options(attn_check PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                    LINKER:--no-undefined)
# As a COLD layer.
target_compile_options(attn_check PRIVATE -O1)
attn_precompile(attn_check)
set_target_properties(attn_check PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${ATTN_PACKAGE_DIR})

add_executable(attn-check main.cpp)
target_link_libraries(attn-check PRIVATE attn_check)
set_target_properties(attn-check PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${ATTN_PACKAGE_DIR}/bin
                      BUILD_RPATH_USE_ORIGIN ON INSTALL_RPATH $ORIGIN/..)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
file(CREATE_LINK ../lib/attn_check/bin/attn-check ${PROJECT_BINARY_DIR}/bin/attn-check SYMBOLIC)
