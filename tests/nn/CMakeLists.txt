sluice_test(nn SOURCES layer_test.cc LIBRARIES sluice_models Sluice::torch)
