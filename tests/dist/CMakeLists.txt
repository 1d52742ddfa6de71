sluice_test(dist
  SOURCES communicator_test.cc launch_test.cc main.cc stop_signals_test.cc topology_test.cc
          world_test.cc
  LIBRARIES MPI::MPI_CXX)

add_executable(failing_job failing_job.cc)
target_link_libraries(failing_job PRIVATE sluice_dist)

set(mpirun ${PROJECT_SOURCE_DIR}/scripts/mpirun.sh)
foreach(ranks IN ITEMS 1 2 3)
  add_test(NAME dist_on_${ranks} COMMAND ${PROJECT_SOURCE_DIR}/tests/support/in-own-tmpdir.sh
                                         ${mpirun} -n ${ranks} $<TARGET_FILE:dist_test>)
  set_tests_properties(dist_on_${ranks} PROPERTIES TIMEOUT 300 ENVIRONMENT SLUICE_TEST_SHARE_GPU=1)
endforeach()

# Both jobs must end. Only after an abort does every launcher pass on the failed rank's status.
set(failing_job ${mpirun} -n 3 $<TARGET_FILE:failing_job>)
add_test(NAME dist_abort COMMAND sh -c "\"$@\"; test $? = 7" sh ${failing_job} abort)
add_test(NAME dist_unwind COMMAND ${failing_job} unwind)
set_tests_properties(dist_abort dist_unwind PROPERTIES TIMEOUT 60)
set_tests_properties(dist_unwind PROPERTIES PASS_REGULAR_EXPRESSION "unwound: the last rank fails")

add_executable(watched_job watched_job.cc)
target_link_libraries(watched_job PRIVATE sluice_dist)

# The job's output, which ends with its exit status, must match the rest of the arguments joined,
# and hold one error at most. One rank runs with no launcher.
function(watchdog_test way culprit ranks)
  set(name watchdog_${way}_${culprit}_of_${ranks})
  set(job $<TARGET_FILE:watched_job> ${way} ${culprit})
  if(ranks GREATER 1)
    list(PREPEND job ${mpirun} -n ${ranks})
  endif()
  string(JOIN "" expected ${ARGN})
  add_test(NAME ${name} COMMAND sh -c "\"$@\"; echo status $?" sh ${job})
  set_tests_properties(${name} PROPERTIES TIMEOUT 60 PASS_REGULAR_EXPRESSION "${expected}\n$"
                                          FAIL_REGULAR_EXPRESSION "error:.*error:")
endfunction()

set(reading "on [^ ]+ .step 3: reading a batch.")
watchdog_test(slow 0 3 "status 0")
watchdog_test(hang 0 1 "rank 0 on [^ ]+ .step 3: update. has made no progress.*last action.*status 1")
watchdog_test(sleep 1 3 "rank 1 ${reading} has made no progress for 1s, and holds up rank 0 on "
                        "[^ ]+ .step 3: all-reduce.*last action on rank 0.*status 1")
watchdog_test(stop 1 3 "rank 1 ${reading} has not answered.*last action on rank 0.*status 1")
watchdog_test(stop 0 3 "rank 0 ${reading} has not answered.*last action on rank 2.*status 1")
watchdog_test(break 1 3 "rank 1 ${reading} has lost the others: the link is down.*status 1")
watchdog_test(throw 0 3 "the disk is full.*status 1")
watchdog_test(throw 1 3 "the disk is full.*status 1")

# Two runs of the suite are quick. Most other tests have deadlines of a second, or wait out the
# grace that a failed rank gives the others.
get_directory_property(long TESTS)
list(REMOVE_ITEM long dist dist_on_3)
set_tests_properties(${long} PROPERTIES LABELS long RUN_SERIAL ON)
