"""The saved format, and the check that a file belongs to a model."""
