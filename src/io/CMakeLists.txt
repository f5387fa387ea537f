find_package(HDF5 1.10.7 REQUIRED COMPONENTS C)
find_package(ZLIB REQUIRED)
find_path(MINIZIP_INCLUDE_DIR unzip.h PATH_SUFFIXES minizip REQUIRED)
find_library(MINIZIP_LIBRARY minizip REQUIRED)

attn_layer(io
  SOURCES
    # Bytes to named entries.
    archive.cpp array.cpp bytes.cpp entry.cpp hdf5.cpp hdf5_reader.cpp json_text.cpp numpy.cpp pickle.cpp
    pickled_tensors.cpp safetensors.cpp sources.cpp zip.cpp
    # Entries to attention calls.
    api_record.cpp axes.cpp case_reader.cpp fields.cpp flashinfer.cpp grouping.cpp head_axes.cpp items.cpp
    leftovers.cpp names.cpp precision.cpp reading.cpp saved_case.cpp stored_options.cpp understand.cpp
    # Writing.
    atomic_file.cpp case_writer.cpp
  USES attn_core
  PRIVATE HDF5::HDF5 ZLIB::ZLIB ${MINIZIP_LIBRARY})
target_include_directories(attn_io SYSTEM PRIVATE ${MINIZIP_INCLUDE_DIR})
