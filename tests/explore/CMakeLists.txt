attn_test(explore SOURCES plan_test.cpp USES attn_explore)
