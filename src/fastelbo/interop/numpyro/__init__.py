"""The import of NumPyro models."""
