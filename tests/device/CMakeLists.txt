attn_test(device SOURCES measures_test.cpp runtime_test.cpp USES attn_attention attn_device)
