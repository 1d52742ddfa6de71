sluice_test(scaler
  SOURCES ../dist/main.cc loss_scale_test.cc sharded_grad_scaler_test.cc
  LIBRARIES Sluice::torch)

sluice_test_on_3(scaler * 1)
