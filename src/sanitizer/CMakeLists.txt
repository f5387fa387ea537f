find_package(EXPAT REQUIRED)

attn_layer(sanitizer COLD
  SOURCES addresses.cpp false_reports.cpp faults.cpp installation.cpp records.cpp session.cpp tool_run.cpp
  USES attn_trial
  PRIVATE attn_device attn_io EXPAT::EXPAT)

# Preloaded into users' programs. It is C, so that it cannot bring in a libstdc++ older than theirs.
add_library(attn_witness MODULE witness.c)
target_link_libraries(attn_witness PRIVATE ${CMAKE_DL_LIBS})
# Its dlsym must end in a tail call.
target_compile_options(attn_witness PRIVATE -O2 -fno-sanitize=all)
set_target_properties(attn_witness PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${ATTN_PACKAGE_DIR})
add_dependencies(attn_sanitizer attn_witness)
