attn_test(screen SOURCES screen_test.cpp USES attn_screen attn_probes)
