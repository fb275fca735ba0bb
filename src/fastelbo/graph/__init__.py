"""Array programs as graphs: tracing NumPy code into them, and evaluating and differentiating them."""

from fastelbo.graph.rewrites import identities as _identities  # noqa: F401  (registers itself)
