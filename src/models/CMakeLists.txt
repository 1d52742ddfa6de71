sluice_layer(models USES nn)
