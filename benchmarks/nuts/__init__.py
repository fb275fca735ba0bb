"""Default NUTS of other libraries: 4 chains of 1,000 warm-up and 1,000 kept draws.

Each module has `compile_sampler(name, args)`, which returns two functions: one that runs the chains, which
is timed, and one that turns its result into draws by site. `python -m benchmarks.nuts` runs one of them in
a process of its own, so that it can have a timeout and another Python environment.
"""

CHAINS, WARM_UP_DRAWS, KEPT_DRAWS = 4, 1000, 1000
PEERS = ("NumPyro", "stanli", "nutpie")
