find_package(HDF5 1.10.7 REQUIRED COMPONENTS C)
find_package(ZLIB REQUIRED)
find_path(MINIZIP_INCLUDE_DIR unzip.h PATH_SUFFIXES minizip REQUIRED)
find_library(MINIZIP_LIBRARY minizip REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
attn_layer(io
  SOURCES ${sources}
  USES attn_attention
  PRIVATE HDF5::HDF5 ZLIB::ZLIB ${MINIZIP_LIBRARY})
target_include_directories(attn_io SYSTEM PRIVATE ${MINIZIP_INCLUDE_DIR})
