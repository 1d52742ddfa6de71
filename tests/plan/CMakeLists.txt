sluice_test(plan SOURCES cases.cc hazards_test.cc interpreter.cc lanes_test.cc
                         planner_test.cc schedule_test.cc)
