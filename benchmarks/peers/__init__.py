"""The libraries that fastelbo is timed against, one module each.

A module has `WORKLOADS`, the names it covers, and a class `Peer(name, workload)` with `compute_gradient(z)`
and `make_point_loop(points)`; one that can batch draws also has `make_elbo_loop(q, draws)`. A loop is the
`run` of `timing.best_time`, and is native code, so that a peer pays nothing for Python.
"""

import importlib
import importlib.util

import numpy as np

from .. import workloads

PEERS = ("NumPyro", "stanli", "PyMC")


def import_peer(peer):
    return importlib.import_module(f"{__name__}.{peer.lower()}")


def list_peers(name):
    """Return the installed peers that have a version of this workload."""
    installed = (peer for peer in PEERS if importlib.util.find_spec(peer.lower()))
    return [peer for peer in installed if name in import_peer(peer).WORKLOADS]


def build_peer(peer, name, workload, model):
    """Compile a workload in a peer, and check that it gives the gradient of fastelbo's `model`."""
    built = import_peer(peer).Peer(name, workload)
    for z in workloads.make_probe_points(model.dim):
        expected = model.log_density_and_grad(z)[1]
        error = np.abs(built.compute_gradient(z) - expected).max() / np.abs(expected).max()
        if not error < 1e-7:
            raise RuntimeError(f"{peer} and fastelbo differ on {name}: relative error {error:.1e}")
    return built
