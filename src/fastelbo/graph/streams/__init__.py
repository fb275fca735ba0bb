"""Out-of-core data: memory maps and Dask arrays, read one partition of rows at a time.

A model is traced once, on symbols of full length, so `len(y)` is right and the graph shows whether rows
are mixed. Each partition then replaces the symbols, and is folded and compiled like any other data.
"""

from fastelbo.graph.streams.nodes import (
    LOADING_ADVICE,
    Stream,
    find_sources,
    find_streams,
    get_backing_array,
    get_stream_node,
    is_mapped_column,
    replace_streams_with_feeds,
)
from fastelbo.graph.streams.source import Source, guard_sources, is_streamed
from fastelbo.graph.streams.summaries import evaluate_stream_reductions

__all__ = [
    "LOADING_ADVICE",
    "Source",
    "Stream",
    "evaluate_stream_reductions",
    "find_sources",
    "find_streams",
    "get_backing_array",
    "get_stream_node",
    "guard_sources",
    "is_mapped_column",
    "is_streamed",
    "replace_streams_with_feeds",
]
