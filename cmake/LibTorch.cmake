# Defines Sluice::torch and, with CUDA, Sluice::nccl and Sluice::cudnn.
#
# The libraries are linked directly because the wheel's own find_package(Torch) demands a CUDA
# toolkit even for a CPU build, and overrides the CUDA architectures. A LibTorch on
# CMAKE_PREFIX_PATH wins over the wheel in .venv; pip's build puts its own site-packages there.

file(GLOB wheels ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages)
list(TRANSFORM wheels APPEND /torch OUTPUT_VARIABLE torch_hints)
find_library(SLUICE_TORCH_CPU torch_cpu HINTS ${torch_hints} PATH_SUFFIXES lib torch/lib)
if(NOT SLUICE_TORCH_CPU)
  message(FATAL_ERROR "LibTorch was not found. Run `make build`, which installs it in .venv, or "
                      "add the folder of a LibTorch 2.11 or later to CMAKE_PREFIX_PATH.")
endif()
cmake_path(GET SLUICE_TORCH_CPU PARENT_PATH torch_lib)
cmake_path(GET torch_lib PARENT_PATH torch_root)

add_library(Sluice::torch INTERFACE IMPORTED)
target_include_directories(Sluice::torch INTERFACE ${torch_root}/include)
target_link_libraries(Sluice::torch INTERFACE ${SLUICE_TORCH_CPU} ${torch_lib}/libc10.so)

if(SLUICE_WITH_CUDA)
  if(NOT EXISTS ${torch_lib}/libtorch_cuda.so)
    message(FATAL_ERROR "${torch_root} is a CPU-only LibTorch. Install a CUDA build of it, or "
                        "configure with -DSLUICE_CUDA=OFF.")
  endif()
  # libtorch_cuda registers its operators when it is loaded, so the linker must not drop it.
  target_link_libraries(Sluice::torch INTERFACE
    "-Wl,--push-state,--no-as-needed,${torch_lib}/libtorch_cuda.so,--pop-state"
    ${torch_lib}/libc10_cuda.so CUDA::cudart)

  # A process holds one cuBLAS, cuDNN and NCCL, so ours must be those that LibTorch was built against.
  find_library(SLUICE_CUBLAS_LT NAMES libcublasLt.so.13 REQUIRED
               HINTS ${torch_root}/../nvidia/cu13/lib ${torch_lib} ${CUDAToolkit_LIBRARY_DIR})
  cmake_path(GET SLUICE_CUBLAS_LT PARENT_PATH cublas_lib)
  list(PREPEND CMAKE_BUILD_RPATH ${cublas_lib})  # ahead of the toolkit's
  set(nccl_hint ${torch_root}/../nvidia/nccl)
  find_library(SLUICE_NCCL NAMES libnccl.so.2 nccl HINTS ${nccl_hint}/lib REQUIRED)
  find_path(SLUICE_NCCL_INCLUDE nccl.h HINTS ${nccl_hint}/include REQUIRED)
  add_library(Sluice::nccl INTERFACE IMPORTED)
  target_include_directories(Sluice::nccl INTERFACE ${SLUICE_NCCL_INCLUDE})
  target_link_libraries(Sluice::nccl INTERFACE ${SLUICE_NCCL} CUDA::cudart)

  set(cudnn_hint ${torch_root}/../nvidia/cudnn)
  find_library(SLUICE_CUDNN NAMES libcudnn.so.9 HINTS ${cudnn_hint}/lib ${torch_lib} REQUIRED)
  find_path(SLUICE_CUDNN_INCLUDE cudnn.h HINTS ${cudnn_hint}/include REQUIRED)
  # The wheel nvidia-cudnn-frontend puts its headers here.
  find_path(SLUICE_CUDNN_FRONTEND cudnn_frontend.h HINTS ${torch_root}/.. ${wheels}
            PATH_SUFFIXES include REQUIRED)
  add_library(Sluice::cudnn INTERFACE IMPORTED)
  target_include_directories(Sluice::cudnn INTERFACE ${SLUICE_CUDNN_INCLUDE} ${SLUICE_CUDNN_FRONTEND})
  target_link_libraries(Sluice::cudnn INTERFACE "-Wl,${SLUICE_CUDNN}")
  cmake_path(GET SLUICE_CUDNN PARENT_PATH cudnn_lib)
  list(PREPEND CMAKE_BUILD_RPATH ${cudnn_lib})
endif()
