cmake_minimum_required(VERSION 3.22)
project(attn_check VERSION 0.2.0 LANGUAGES C CXX)

option(ATTN_CHECK_CUDA "Build the GPU code when nvcc is found" ON)
option(ATTN_CHECK_TESTS "Build the tests and benchmarks" OFF)
option(ATTN_CHECK_PORTABLE "Link the C++ library and HDF5 in" $ENV{ATTN_CHECK_PORTABLE})
option(ATTN_CHECK_SMALL "Compress the GPU code, and leave out most line tables" OFF)
option(ATTN_CHECK_WERROR "Treat compiler warnings as errors" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Libraries.cmake)
include(cmake/Targets.cmake)

# The layers, lowest first. Each may include only those before it.
foreach(layer src/core src/plugin src/attention src/trial src/device src/io src/delays src/reference
              src/screen src/diagnose src/stage src/repro src/judge src/runner src/sanitizer probes src/explore src/report src/triage
              src/commands src/capture cli kernels src/torch src/python)
  add_subdirectory(${layer})
endforeach()

if(ATTN_HAS_CUDA AND ATTN_CHECK_SMALL)
  # The shipped kernels keep their line tables, so that `sanitize` names the line of a planted defect.
  foreach(kernel cuda hopper ring)
    target_compile_options(kernel_${kernel} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>)
  endforeach()
endif()

include(cmake/Install.cmake)

if(ATTN_CHECK_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
