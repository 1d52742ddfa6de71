# Language level, warnings, sanitizers and the optional CUDA compiler. Sets SLUICE_WITH_CUDA.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

find_program(SLUICE_CCACHE ccache)
if(SLUICE_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${SLUICE_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${SLUICE_CCACHE})
endif()

# Contraction is off so that a formula gives the same bits on every instruction set.
set(cxx_options -Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion -ffp-contract=off
                -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  list(APPEND cxx_options -Wno-restrict)  # GCC bug 105651: fires inside std::string
endif()
if(CMAKE_UNITY_BUILD)
  # GCC takes a batch's files for headers, where types in an unnamed namespace are suspect.
  list(APPEND cxx_options $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endif()
set(cuda_options --expt-relaxed-constexpr -lineinfo -Xfatbin=-compress-all --compress-mode=size)
if(SLUICE_WERROR)
  list(APPEND cxx_options -Werror)
  list(APPEND cuda_options -Werror=all-warnings)
endif()
if(SLUICE_SANITIZE)
  list(APPEND cxx_options -fsanitize=${SLUICE_SANITIZE} -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${SLUICE_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")

set(SLUICE_WITH_CUDA ${SLUICE_CUDA})
if(SLUICE_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit 13 QUIET)
  set(SLUICE_WITH_CUDA ${CUDAToolkit_FOUND})
endif()
if(SLUICE_WITH_CUDA)
  find_package(CUDAToolkit 13 REQUIRED)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  # Machine code for Ampere, Ada, Hopper and Blackwell. The PTX serves the rest, but only under a
  # driver that is as new as the toolkit.
  if(NOT DEFINED ENV{CUDAARCHS})  # which CMake takes as the default
    set(CMAKE_CUDA_ARCHITECTURES "80-real;89-real;90;100-real;120-real"
        CACHE STRING "GPU architectures to compile for")
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)  # one runtime, shared with LibTorch
  set(CMAKE_CUDA_STANDARD 17)
  enable_language(CUDA)
  add_compile_definitions(SLUICE_WITH_CUDA)
endif()
message(STATUS "Sluice: CUDA back end: ${SLUICE_WITH_CUDA}")

find_package(Threads REQUIRED)
