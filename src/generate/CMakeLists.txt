sluice_layer(generate USES runtime LIBRARIES Sluice::torch)
