sluice_layer(objectives USES generate runtime LIBRARIES Sluice::torch)
