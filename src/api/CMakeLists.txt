sluice_layer(api USES train LIBRARIES Sluice::torch)
