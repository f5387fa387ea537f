attn_test(sanitizer SOURCES addresses_test.cpp USES attn_sanitizer)

add_library(fake_driver SHARED fake_driver.c)
target_link_options(fake_driver PRIVATE LINKER:-Bsymbolic)
set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/fake-driver)
add_library(fake_nvml SHARED fake_nvml.c)
set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/fake-nvml)

if(ATTN_HAS_CUDA)
  add_executable(faulty faulty.cu)
  set_target_properties(faulty PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endif()
