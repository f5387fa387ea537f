attn_test(triage SOURCES triage_test.cpp USES attn_triage)
