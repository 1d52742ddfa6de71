sluice_test(runtime SOURCES config_changes_test.cc LIBRARIES Sluice::torch)
