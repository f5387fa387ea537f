cmake_minimum_required(VERSION 3.22)
project(attn_check VERSION 0.1.0 LANGUAGES C CXX)

option(ATTN_CHECK_CUDA "Build the GPU code when nvcc is found" ON)
option(ATTN_CHECK_TESTS "Build the tests and benchmarks" OFF)
option(ATTN_CHECK_WERROR "Treat compiler warnings as errors" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Targets.cmake)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(nlohmann_json REQUIRED)

# The layers, lowest first. Each may include only those before it.
foreach(layer src/core src/plugin src/attention src/trial src/device src/io src/reference src/screen
              src/diagnose src/stage src/repro src/judge src/runner src/sanitizer probes src/explore src/report src/triage
              src/commands src/capture cli kernels src/torch src/python)
  add_subdirectory(${layer})
endforeach()

include(cmake/Install.cmake)

if(ATTN_CHECK_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
