"""The parts of sluice.transformers and sluice.trl."""
