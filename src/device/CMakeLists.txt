attn_layer(device
  SOURCES cpu_device.cpp device.cpp driver.cpp host_memory.cpp paged_range.cpp parallel.cpp walk.cpp
  CUDA_SOURCES cuda_api.cpp cuda_device.cu cuda_memory.cpp
  USES attn_core Threads::Threads ${CMAKE_DL_LIBS})
