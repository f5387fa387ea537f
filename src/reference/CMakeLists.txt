attn_layer(reference
  SOURCES cpu.cpp cpu_rows.cpp cpu_simd.cpp joint_gradient.cpp reference.cpp rounded_operands.cpp
  CUDA_SOURCES cuda/compute.cu cuda/decode.cu cuda/general.cu cuda/lean.cu cuda/narrow.cu cuda/scored.cu cuda/wide.cu
  USES attn_attention attn_device)
# These let loops with comparisons vectorise. None of them changes how NaN or Inf behave.
target_compile_options(attn_reference PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-fopenmp-simd;-fno-trapping-math;-fno-math-errno;-ffp-contract=fast>")
# The precompiled header was made without them.
set_target_properties(attn_reference PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
