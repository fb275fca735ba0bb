"""Extension modules, built from csrc/."""
