"""The optimisers that `fit_speed` compares, one module for each peer.

A module has `WORKLOADS`, `SETTINGS`, and `prepare_run(name, workload, model)`. That gives a function
`run(setting, record)`, which compiles, calls `record.start()`, and then calls `record(loc, scale)` as it
goes until that returns True.
"""
