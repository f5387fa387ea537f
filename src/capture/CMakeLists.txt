attn_layer(capture
  SOURCES blame.cpp call.cpp cases.cpp extract.cpp history.cpp hooks.cpp inspector.cpp journal.cpp
          operators.cpp process_report.cpp replays.cpp run.cpp scanner.cpp session.cpp settings.cpp targets.cpp
  CUDA_SOURCES cuda_scanner.cu
  USES attn_trial attn_device attn_io attn_judge attn_screen attn_runner attn_report)

add_library(attn_check_preload MODULE preload.c)
target_link_libraries(attn_check_preload PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(attn_check_preload PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${ATTN_PACKAGE_DIR})
