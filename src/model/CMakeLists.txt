sluice_layer(model USES checkpoint plan kernels data core LIBRARIES Sluice::torch)
