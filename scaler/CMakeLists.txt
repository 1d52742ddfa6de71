sluice_layer(scaler
  USES dist core
  LIBRARIES Sluice::torch)
