"""The import of PyMC models, and the translation of PyTensor graphs."""
