# Each script ends with the text of runtime.py.
file(READ runtime.py runtime)
file(CONFIGURE OUTPUT runtime.inc CONTENT "R\"runtime(@runtime@)runtime\"\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS runtime.py)

attn_layer(repro COLD SOURCES script.cpp USES attn_trial attn_stage)
target_include_directories(attn_repro PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
