attn_test(core SOURCES core_test.cpp USES attn_trial)
