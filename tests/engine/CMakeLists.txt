sluice_test(engine SOURCES engine_test.cc ../dist/main.cc LIBRARIES Sluice::torch)

# These mostly wait for their random delays, so they start first and together.
sluice_test_on_3(engine */cpu 3)
set_tests_properties(engine PROPERTIES COST 3)
