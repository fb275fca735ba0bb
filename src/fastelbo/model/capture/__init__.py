"""Capture of the data that a model function reads, so that each trace sees the same values."""
