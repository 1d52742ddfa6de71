sluice_layer(kernels
  CUDA_SOURCES cuda/fp8_gemm.cc attention/capped.cc attention/cudnn_ragged.cc
               attention/cudnn_rows.cc attention/flash.cc attention/paged.cc
  USES formats core
  LIBRARIES Sluice::torch)
if(SLUICE_WITH_CUDA)
  # As a flag, or CMake would try to order its folder against the toolkit's, which has one too.
  target_link_libraries(sluice_kernels PRIVATE "-Wl,${SLUICE_CUBLAS_LT}" Sluice::cudnn)
endif()
