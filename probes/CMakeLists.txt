attn_layer(probes COLD
  SOURCES batch.cpp bounds.cpp calls.cpp delays.cpp dropout.cpp empty.cpp far.cpp history.cpp large.cpp layout.cpp limits.cpp mask.cpp
          options.cpp packing.cpp pages.cpp poison.cpp probe.cpp queries.cpp race.cpp registry.cpp sizes.cpp
          stream.cpp values.cpp
  USES attn_trial attn_plugin)
