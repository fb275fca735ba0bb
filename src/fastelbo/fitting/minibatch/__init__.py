"""Optimisation by stochastic gradients: for guides, params and minibatches."""
