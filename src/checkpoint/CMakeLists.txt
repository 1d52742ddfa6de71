sluice_layer(checkpoint USES data plan optim formats core)
target_link_libraries(sluice_checkpoint PUBLIC sluice_model)
