"""Recording plain NumPy and SciPy code as a graph."""

from fastelbo.graph.tracing import (  # noqa: F401  (they fill the tracer's tables)
    assignment,
    diagonals,
    linalg,
    orderings,
    polynomials,
    products,
    reductions,
    selection,
    shapes,
    special,
    ufuncs,
)
from fastelbo.graph.tracing.conversion import as_array, lift_node_function, to_node
from fastelbo.graph.tracing.dtypes import make_stream_tracer
from fastelbo.graph.tracing.recording import record_operations
from fastelbo.graph.tracing.scan import scan
from fastelbo.graph.tracing.tracer import Tracer

__all__ = [
    "Tracer",
    "as_array",
    "lift_node_function",
    "make_stream_tracer",
    "record_operations",
    "scan",
    "to_node",
]
