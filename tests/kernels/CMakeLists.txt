attn_test(kernels SOURCES array.cpp call.cpp conformance_test.cpp defects_test.cpp plain.cpp serving_witnesses.cpp
  USES ${CMAKE_DL_LIBS})
target_include_directories(kernels_test PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
add_dependencies(kernels_test kernel_cpu)
if(ATTN_HAS_CUDA)
  add_dependencies(kernels_test kernel_cuda kernel_hopper kernel_ring)
  target_link_libraries(kernels_test PRIVATE CUDA::cudart_static)
endif()
