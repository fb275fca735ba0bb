"""The graph's operations. Each has one entry: NumPy meaning, gradient rule and emission."""
