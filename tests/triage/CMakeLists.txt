attn_test(triage SOURCES history_test.cpp race_test.cpp triage_test.cpp USES attn_triage)
