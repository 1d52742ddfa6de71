sluice_layer(plan USES optim dist offload core)
