attn_layer(stage
  SOURCES arguments.cpp caller.cpp failure.cpp inputs.cpp own_memory.cpp region.cpp stage.cpp
  USES attn_trial attn_plugin attn_device attn_io)
