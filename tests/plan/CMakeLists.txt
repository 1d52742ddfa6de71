sluice_test(plan SOURCES batch_split_test.cc cases.cc hazards_test.cc interpreter.cc lanes_test.cc
                         mesh_test.cc planner_test.cc schedule_test.cc)

# The quick tier checks every property on its first seeds, and the long one on all of them.
set_tests_properties(plan PROPERTIES ENVIRONMENT SLUICE_TEST_CASES=20)
add_test(NAME plan_all_seeds COMMAND plan_test)
set_tests_properties(plan_all_seeds PROPERTIES TIMEOUT 300 LABELS long)
