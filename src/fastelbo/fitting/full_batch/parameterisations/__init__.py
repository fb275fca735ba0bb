"""The coordinates in which the full-batch optimiser moves each family."""
