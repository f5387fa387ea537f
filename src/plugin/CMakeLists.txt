attn_layer(plugin SOURCES loader.cpp USES attn_core ${CMAKE_DL_LIBS})
