# attn_kernel(NAME SOURCES...) makes the plug-in kernels/NAME.so in the package's folder.
function(attn_kernel name)
  add_library(kernel_${name} MODULE ${ARGN})
  target_include_directories(kernel_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
  target_link_options(kernel_${name} PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined)
  set_target_properties(kernel_${name} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${ATTN_PACKAGE_DIR}/kernels)
endfunction()

attn_kernel(cpu cpu/backward.cpp cpu/cache.cpp cpu/forward.cpp cpu/job.cpp cpu/lists.cpp cpu/merge.cpp
                cpu/plugin.cpp cpu/rows.cpp cpu/scores.cpp cpu/simd.cpp)
target_link_libraries(kernel_cpu PRIVATE Threads::Threads)
# Loops with a choice in them vectorise only when comparisons are not taken to trap.
set_source_files_properties(cpu/simd.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

if(ATTN_HAS_CUDA)
  attn_kernel(cuda cuda/backward.cu cuda/forward.cu cuda/paged.cu cuda/plugin.cpp)
  target_link_libraries(kernel_cuda PRIVATE CUDA::cudart_static)

  attn_kernel(ring ring/forward.cu ring/plugin.cpp)
  target_link_libraries(kernel_ring PRIVATE CUDA::cudart_static)

  attn_kernel(hopper hopper/forward.cu hopper/plugin.cpp)
  target_link_libraries(kernel_hopper PRIVATE CUDA::cudart_static)
  attn_build_for_hopper(kernel_hopper)
endif()
