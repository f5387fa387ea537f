attn_layer(diagnose
  SOURCES codes.cpp diagnose.cpp excuse.cpp keys.cpp lists.cpp logits.cpp options.cpp patterns.cpp quantised.cpp reading.cpp
          refit.cpp rounded_dp.cpp roundings.cpp scale.cpp shortcuts.cpp storage.cpp
  USES attn_attention attn_device
  PRIVATE attn_reference)
