attn_layer(stage
  SOURCES arguments.cpp caller.cpp failure.cpp inputs.cpp own_memory.cpp region.cpp stage.cpp
          forms/codes.cpp forms/forms.cpp forms/lists.cpp forms/new_rows.cpp forms/parts.cpp
  USES attn_trial attn_plugin attn_device attn_io attn_reference)
