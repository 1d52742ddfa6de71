sluice_layer(plan USES optim formats dist offload core)
