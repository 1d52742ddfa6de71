find_package(CLI11 REQUIRED)

foreach(program IN ITEMS adam_bench swap_bench)
  add_executable(${program} ${program}.cc main.cc)
  target_link_libraries(${program} PRIVATE sluice_plan CLI11::CLI11)
endforeach()

# Linked to the shared library, so that a GPU bundle has the kernels only once.
add_executable(attention_bench attention_bench.cc main.cc)
target_include_directories(attention_bench PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(attention_bench PRIVATE libsluice Sluice::torch CLI11::CLI11)
