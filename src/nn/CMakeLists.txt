sluice_layer(nn USES engine checkpoint data plan kernels LIBRARIES Sluice::torch)
