sluice_test(engine SHARED SOURCES engine_test.cc ../dist/main.cc LIBRARIES Sluice::torch)
set_tests_properties(engine PROPERTIES COST 3 ENVIRONMENT GTEST_FILTER=-*EveryCombination*)

# These mostly wait for their random delays, so they start first and together.
add_test(NAME engine_combinations COMMAND engine_test --gtest_filter=*EveryCombination*)
set_tests_properties(engine_combinations PROPERTIES COST 3 TIMEOUT 300 LABELS long)
sluice_test_on_3(engine */cpu 3 LABELS long)
