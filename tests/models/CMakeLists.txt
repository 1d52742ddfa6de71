sluice_test(models SOURCES architecture_test.cc transformers_model_test.cc LIBRARIES Sluice::torch)
