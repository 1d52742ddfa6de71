sluice_layer(checkpoint USES plan optim formats offload core)
