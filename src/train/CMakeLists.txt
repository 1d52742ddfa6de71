sluice_layer(train USES engine config LIBRARIES Sluice::torch)
