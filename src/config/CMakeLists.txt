sluice_layer(config USES objectives)
