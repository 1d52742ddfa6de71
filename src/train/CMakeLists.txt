sluice_layer(train USES config objectives runtime LIBRARIES Sluice::torch)
