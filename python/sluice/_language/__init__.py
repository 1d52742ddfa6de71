"""transformers' causal models under the `sluice` command: src/models/transformers_model.h."""
