sluice_test(nn SHARED SOURCES layer_test.cc LIBRARIES Sluice::torch)
