attn_layer(screen SOURCES screen.cpp CUDA_SOURCES batches.cu doubts.cu pack.cu warps.cu USES attn_reference)

if(ATTN_HAS_CUDA)
  add_library(attn_screen_hopper OBJECT warpgroups.cu)
  target_link_libraries(attn_screen_hopper PRIVATE attn_reference)
  attn_build_for_hopper(attn_screen_hopper)
  target_sources(attn_screen PRIVATE $<TARGET_OBJECTS:attn_screen_hopper>)
endif()
