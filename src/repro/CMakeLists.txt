attn_layer(repro SOURCES script.cpp script_pieces.cpp USES attn_core)
