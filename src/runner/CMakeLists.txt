attn_layer(runner
  SOURCES channel.cpp crew.cpp host.cpp interrupt.cpp messages.cpp output_relay.cpp sharing.cpp
          supervisor.cpp worker.cpp worker_pool.cpp
  USES attn_trial attn_plugin attn_judge ${CMAKE_DL_LIBS}
  PRIVATE spdlog::spdlog)
# Messages are small, and the JSON library is slow to optimise.
set_source_files_properties(messages.cpp PROPERTIES COMPILE_OPTIONS -O1)
