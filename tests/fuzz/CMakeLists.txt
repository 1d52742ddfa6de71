# A project of its own, so that the parsers build with clang and without LibTorch, MPI or CUDA.
# `make fuzz` builds and runs it.
cmake_minimum_required(VERSION 3.22)
project(SluiceFuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options(-O1 -gline-tables-only -Wall -Wextra -Wno-missing-field-initializers
                    -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_compile_definitions(_GLIBCXX_ASSERTIONS)  # ASan cannot see an overrun of a mapped file's span
add_link_options(-fsanitize=fuzzer,address,undefined)

find_package(nlohmann_json 3.10 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(yaml_cpp REQUIRED IMPORTED_TARGET yaml-cpp)
find_path(SLUICE_XXHASH_INCLUDE xxhash.h REQUIRED)

cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)

# Every component's config and every file format, and then the few files that those call. The rest
# of their layers would need LibTorch or MPI, or only slow the build.
file(GLOB sources CONFIGURE_DEPENDS
  ${root}/scaler/config.cc ${root}/src/*/config.cc ${root}/src/config/deepspeed/*.cc
  ${root}/src/formats/*.cc)
list(FILTER sources EXCLUDE REGEX "/relax\\.cc$")  # no parser: it calls the planner
foreach(source IN ITEMS core/buffer core/fields core/file core/json core/text
                        src/checkpoint/checksum src/checkpoint/lora_config src/checkpoint/manifest
                        src/config/config_file src/config/other_names src/optim/learning_rate)
  list(APPEND sources ${root}/${source}.cc)
endforeach()
add_library(parsers STATIC ${sources})
# As one file, or most of the build would go into instrumenting the same templates in each.
set_target_properties(parsers PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(parsers PUBLIC ${root} ${root}/include)
target_include_directories(parsers SYSTEM PRIVATE ${SLUICE_XXHASH_INCLUDE})
target_link_libraries(parsers PUBLIC nlohmann_json::nlohmann_json PRIVATE PkgConfig::yaml_cpp)

foreach(parser IN ITEMS config deepspeed manifest safetensors token_file)
  add_executable(${parser}_fuzzer ${parser}_fuzzer.cc)
  target_link_libraries(${parser}_fuzzer PRIVATE parsers)
endforeach()
