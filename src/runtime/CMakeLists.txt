sluice_layer(runtime USES models nn engine checkpoint data plan LIBRARIES Sluice::torch)
