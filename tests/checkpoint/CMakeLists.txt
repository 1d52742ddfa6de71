sluice_test(checkpoint SOURCES config_test.cc manifest_test.cc write_behind_test.cc)
