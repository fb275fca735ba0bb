"""Benchmarks of fastelbo: the workloads, the peers, and the code that times them."""
