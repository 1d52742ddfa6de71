"""Sluice, a ZeRO-3 trainer. The `sluice` command of a wheel starts in `launcher`."""
