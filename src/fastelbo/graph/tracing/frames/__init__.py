"""The boundary between traced values and the objects of pandas, polars and xarray.

Whatever depends on data alone is computed by those libraries, on their own objects. This package handles
only the operations that also involve a traced value. xarray can hold a Tracer as its data. pandas and polars
cannot, so there the result is a `TracedTable`, which gives the library's value or raises `TracingError`.
"""
