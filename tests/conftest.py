"""Settings for the whole run: a kernel cache of its own, and repeatable property-based tests."""

import os
import signal
import sys
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, settings

sys.path.insert(0, str(Path(__file__).parent.parent))  # for `benchmarks.workloads`

# An example may compile a kernel, so its time says nothing.
settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


def pytest_configure(config):
    # xdist's workers start later, so they inherit the variable and share the directory.
    if not os.environ.get("FASTELBO_CACHE_DIR"):
        cache = tempfile.TemporaryDirectory(prefix="fastelbo-tests-")
        os.environ["FASTELBO_CACHE_DIR"] = cache.name
        config.add_cleanup(cache.cleanup)
    # A run in the background inherits an ignored SIGINT, which would defeat the tests of Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["MPLBACKEND"] = "agg"
