attn_test(delays SOURCES delayer_test.cpp listing_test.cpp search_test.cpp tools_test.cpp USES attn_delays attn_triage)
