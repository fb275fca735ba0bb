"""The fitting of a `Flow`: its graph, a regression on draws and their scores, and its ELBO."""
