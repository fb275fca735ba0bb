"""General numerical optimisation. Nothing here imports a model or a family."""
