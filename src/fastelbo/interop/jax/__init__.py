"""The translation of jaxprs into the graph, and custom VJPs for exported functions."""
