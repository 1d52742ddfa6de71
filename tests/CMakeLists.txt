find_package(GTest REQUIRED)

# sluice_test(NAME [SHARED] SOURCES ... [LIBRARIES ...]) makes bin/NAME_test from the tests of layer NAME.
# With SHARED it links libsluice.so, so that a GPU bundle has the kernels only once for all of these.
# Tests that need a GPU skip themselves where there is none.
function(sluice_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "SHARED" "" "SOURCES;LIBRARIES")
  add_executable(${name}_test ${arg_SOURCES})
  if(arg_SHARED)
    target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}
                                                    ${PROJECT_SOURCE_DIR}/include)
    target_link_libraries(${name}_test PRIVATE libsluice)
  else()
    target_link_libraries(${name}_test PRIVATE sluice_${name})
  endif()
  target_link_libraries(${name}_test PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

# sluice_test_on_3(NAME FILTER SHARDS [PROPERTY VALUE ...]) runs those of its tests on three ranks
# too, as SHARDS jobs.
function(sluice_test_on_3 name filter shards)
  set(variables SLUICE_TEST_SHARE_GPU=1 GTEST_FILTER=${filter} GTEST_TOTAL_SHARDS=${shards})
  math(EXPR last "${shards} - 1")
  foreach(shard RANGE ${last})
    add_test(NAME ${name}_on_3_shard_${shard}
             COMMAND ${PROJECT_SOURCE_DIR}/tests/support/in-own-tmpdir.sh
                     ${PROJECT_SOURCE_DIR}/scripts/mpirun.sh -n 3 $<TARGET_FILE:${name}_test>)
    set_tests_properties(${name}_on_3_shard_${shard} PROPERTIES
      TIMEOUT 600 COST ${shards} ENVIRONMENT "${variables};GTEST_SHARD_INDEX=${shard}" ${ARGN})
  endforeach()
endfunction()

# The program as a library, which the servers of e2e/warm load.
add_library(sluice_main MODULE ${PROJECT_SOURCE_DIR}/src/cli/main.cc)
target_link_libraries(sluice_main PRIVATE sluice_cli)
set_target_properties(sluice_main PROPERTIES
  PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
add_dependencies(sluice sluice_main)  # so that it is never the older of the two

foreach(layer IN ITEMS core offload dist scaler formats data optim kernels plan checkpoint config
                       engine nn models runtime train api cli)
  add_subdirectory(${layer})
endforeach()
