# The native halves of the benchmarks. Each is run by the Python script of its topic.

add_library(device_bench MODULE device.cpp)
target_link_libraries(device_bench PRIVATE attn_device)
target_link_options(device_bench PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(device_bench PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)

add_library(bench_kernels MODULE kernels.cpp)
target_include_directories(bench_kernels PRIVATE ${PROJECT_SOURCE_DIR}/src)

add_executable(guarded_launch guarded_launch.cpp)
target_link_libraries(guarded_launch PRIVATE attn_judge)
