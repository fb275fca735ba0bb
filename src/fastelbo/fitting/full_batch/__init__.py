"""Optimisation on all rows, with fixed draws."""
