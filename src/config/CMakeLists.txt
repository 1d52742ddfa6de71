sluice_layer(config USES core)
