# A project of its own, since libFuzzer needs Clang. scripts/fuzz builds and runs it.
cmake_minimum_required(VERSION 3.22)
project(attn_check_fuzz LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
get_filename_component(src ../../../src ABSOLUTE)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
include_directories(${src})
link_libraries(fmt::fmt nlohmann_json::nlohmann_json)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_compile_options(${sanitizers} -gline-tables-only -D_GLIBCXX_ASSERTIONS)
add_link_options(${sanitizers})

add_library(core STATIC ${src}/core/dtype.cpp ${src}/core/json.cpp ${src}/core/problem.cpp
                        ${src}/core/tensor.cpp ${src}/core/text.cpp)
set(readers array.cpp bytes.cpp entry.cpp json_text.cpp names.cpp numpy.cpp pickle.cpp pickled_tensors.cpp
            safetensors.cpp)
list(TRANSFORM readers PREPEND ${src}/io/)
add_library(formats STATIC ${readers})
target_link_libraries(formats core)

add_executable(readers readers.cpp)
target_link_libraries(readers formats)

find_package(HDF5 REQUIRED COMPONENTS C)
file(GLOB rest ${src}/io/*.cpp)
list(REMOVE_ITEM rest ${readers} ${src}/io/atomic_file.cpp ${src}/io/case_writer.cpp)
find_path(MINIZIP_INCLUDE_DIR unzip.h PATH_SUFFIXES minizip REQUIRED)
add_executable(calls calls.cpp ${rest})
target_include_directories(calls PRIVATE ${MINIZIP_INCLUDE_DIR})
target_link_libraries(calls formats HDF5::HDF5 minizip z)
