"""Initial points, and the multi-start search for other optima."""
