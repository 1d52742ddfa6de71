find_package(hwy REQUIRED)

sluice_test(optim
  SOURCES adam_test.cc compact_test.cc config_test.cc gradient_test.cc learning_rate_test.cc
          state_test.cc
  LIBRARIES hwy::hwy)
