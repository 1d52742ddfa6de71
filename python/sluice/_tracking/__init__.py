"""Sends a run to experiment trackers, from beside the trainer. src/train/tracking.cc starts it."""
