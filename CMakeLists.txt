cmake_minimum_required(VERSION 3.22)
project(Sluice VERSION 0.1.0 LANGUAGES CXX)

option(SLUICE_TESTS "Build the tests" ON)
option(CMAKE_UNITY_BUILD "Compile files in batches, which share the work on large headers" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 8 CACHE STRING "Files in a batch; 0: a whole target")
option(SLUICE_WERROR "Treat warnings as errors" ON)
set(SLUICE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO (if nvcc is found)")
set(SLUICE_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Toolchain)
include(LibTorch)
include(Layer)

# Lowest layer first. docs/architecture.md says what each one is for.
set(SLUICE_LAYERS core offload dist scaler src/formats src/optim src/kernels src/plan src/data
                  src/checkpoint src/engine src/nn src/models src/runtime src/generate
                  src/objectives src/config src/train src/api)
foreach(layer IN LISTS SLUICE_LAYERS ITEMS src/cli src/python bench)
  add_subdirectory(${layer})
endforeach()
include(Install)

if(SLUICE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
