"""Hamiltonian Monte Carlo: whitening, warm-up, sampling and convergence diagnostics."""
