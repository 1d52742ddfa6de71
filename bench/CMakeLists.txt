find_package(CLI11 REQUIRED)

foreach(program IN ITEMS adam_bench swap_bench)
  add_executable(${program} ${program}.cc main.cc)
  target_link_libraries(${program} PRIVATE sluice_plan CLI11::CLI11)
endforeach()
