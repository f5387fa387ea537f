attn_layer(trial COLD SOURCES abilities.cpp finding.cpp report.cpp trial.cpp trial_json.cpp USES attn_attention)
