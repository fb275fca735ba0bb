"""The approximations q: Gaussian families and guides."""
