attn_test(device SOURCES driver_test.cpp measures_test.cpp runtime_test.cpp USES attn_attention attn_device)
