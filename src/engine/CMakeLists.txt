sluice_layer(engine
  USES checkpoint plan model kernels optim data scaler dist offload core
  LIBRARIES Sluice::torch)
