sluice_layer(engine USES plan kernels optim scaler dist offload core LIBRARIES Sluice::torch)
