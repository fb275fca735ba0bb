"""Discrete latents in a graph: their values, what depends on them, and sums over them."""
