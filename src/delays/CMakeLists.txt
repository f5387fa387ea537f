attn_layer(delays COLD
  SOURCES delayer.cpp listing.cpp patcher.cpp sanitizer_api.cpp tools.cpp
  USES attn_trial attn_device
  PRIVATE attn_io ${CMAKE_DL_LIBS})

if(ATTN_HAS_CUDA)
  # Patches are no ordinary device code, and are small enough to be built for every generation of cards.
  set(patches ${ATTN_PACKAGE_DIR}/patches.fatbin)
  add_custom_command(OUTPUT ${patches}
    COMMAND ${CMAKE_COMMAND} -E make_directory ${ATTN_PACKAGE_DIR}
    COMMAND ${CMAKE_CUDA_COMPILER} -std=c++20 --expt-relaxed-constexpr --fatbin --compile-as-tools-patch
            -arch=all-major -Wno-deprecated-gpu-targets -I${PROJECT_SOURCE_DIR}/src
            ${CMAKE_CURRENT_SOURCE_DIR}/patches.cu -o ${patches}
    DEPENDS patches.cu board.hpp late_copies.cuh thread.cuh ${PROJECT_SOURCE_DIR}/src/trial/hold_point.hpp)
  add_custom_target(attn_patches DEPENDS ${patches})
  add_dependencies(attn_delays attn_patches)
endif()
