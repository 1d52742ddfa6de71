sluice_layer(models USES nn LIBRARIES Sluice::torch)
