"""Seconds for one call on one workload, in fastelbo and in each peer's best form.

Each time is measured once, on first use, so that compared measurements are close in time.
"""

import json
from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

import fastelbo as fe
from fastelbo import reference

from . import peers, startup, workloads
from .timing import make_call_loop, measure_min_seconds

BATCHES = (1, 16, 64, 1024)


class Case(NamedTuple):
    """An ELBO gradient at `family(dim)`, or with no family the log density's gradient at one point."""

    title: str
    family: Callable | None
    draws: int


POINT = Case("one point", None, 1)
ONE_DRAW = Case("one draw", workloads.make_meanfield, 1)
FEW_DRAWS = Case("16 draws", workloads.make_meanfield, 16)
HEADLINE = Case("64 draws", workloads.make_meanfield, 64)
MANY_DRAWS = Case("1,024 draws", workloads.make_meanfield, 1024)
FULL_RANK = Case("full-rank, 64 draws", workloads.make_fullrank, 64)


def time_call(model, case, threads=None):
    """Seconds for fastelbo's public call as a user writes it, Python's overhead included."""
    z, draws = workloads.make_probe_points(model.dim)[0], case.draws
    q = case.family and case.family(model.dim)

    def evaluate_points(count):
        for _ in range(count):
            model.log_density_and_grad(z)

    def evaluate_estimates(count):
        for _ in range(count):
            fe.elbo_and_grad(model, q, draws=draws, seed=0, threads=threads)

    return measure_min_seconds(evaluate_points if q is None else evaluate_estimates)


def time_products(dim, draws):
    """Seconds that BLAS needs for the two products that a full-rank gradient adds to a mean-field one."""

    def time_size(dim, draws):
        factor, result = np.eye(dim, order="F"), np.empty((dim, dim), order="F")
        noise = np.ones((dim, draws), order="F")

        def multiply_matrices():
            blas.dtrmm(1.0, factor, noise, lower=True, overwrite_b=True)
            blas.dgemm(1.0, noise, noise, trans_b=True, c=result, overwrite_c=True)

        return measure_min_seconds(make_call_loop(multiply_matrices))

    return max(time_size(dim, draws) - time_size(1, 1), 0.0)  # without Python's overhead


class CallTimer:
    """Times workloads on the data of a posteriordb `data_directory`, or on simulated data if that is None.

    The peers' times are read from the JSON file `cache_path`, if given, and missing ones are added to it.
    """

    def __init__(self, data_directory, cache_path):
        self.data_directory, self._path = data_directory, cache_path
        self._saved = json.loads(cache_path.read_text()) if cache_path and cache_path.exists() else {}
        self.first_call_seconds = {}
        for method in ("load_model", "time_fastelbo", "_build_peer"):
            setattr(self, method, cache(getattr(self, method)))

    def load_model(self, name):
        workload = workloads.load_workload(name, self.data_directory)
        start = perf_counter()
        model = workload.model()
        fe.elbo_and_grad(model, HEADLINE.family(model.dim), draws=HEADLINE.draws, seed=0)
        self.first_call_seconds[name] = perf_counter() - start
        return model

    def time_fastelbo(self, name, case, **options):
        return time_call(self.load_model(name), case, **options)

    def time_reference(self, name, case):
        model = self.load_model(name)
        q = case.family(model.dim)
        return measure_min_seconds(
            make_call_loop(reference.elbo_and_grad, model, q, draws=case.draws, seed=0)
        )

    def time_peers(self, name, case):
        """Return seconds by peer."""
        covering = self._get_cached_result(name, "peers", lambda: peers.list_peers(name))
        if not covering:
            raise SystemExit(f"no peer to time {name} against: install the `peers` extra")
        return {peer: self._time_peer(peer, name, case) for peer in covering}

    def time_numpyro_fit(self, name):
        return self._get_cached_result(
            name, "NumPyro fit", lambda: startup.time_new_process("numpyro", name, self.data_directory)
        )

    def _time_peer(self, peer, name, case):
        dim = self.load_model(name).dim

        def time_loop(label, make_loop):
            return self._get_cached_result(
                name, f"{peer} {label}", lambda: measure_min_seconds(make_loop(self._build_peer(peer, name)))
            )

        def time_per_draw(batch):
            return (
                time_loop(batch, lambda built: built.make_elbo_loop(workloads.make_meanfield(dim), batch))
                / batch
            )

        if case.family is None or peer != "NumPyro":
            best = time_loop("point", lambda built: built.make_point_loop(workloads.make_probe_points(dim)))
        else:
            # Several small batches often beat one large one, and then a still larger one will not win.
            best = min(time_per_draw(batch) for batch in BATCHES[:-1] if batch <= case.draws)
            if case.draws >= BATCHES[-1] and best == time_per_draw(BATCHES[-2]):
                best = min(best, time_per_draw(BATCHES[-1]))
        seconds = case.draws * best
        if case.family is workloads.make_fullrank:
            seconds += self._get_cached_result(name, "products", lambda: time_products(dim, case.draws))
        return seconds

    def _build_peer(self, peer, name):
        return peers.build_peer(
            peer, name, workloads.load_workload(name, self.data_directory), self.load_model(name)
        )

    def _get_cached_result(self, name, label, measure):
        results = self._saved.setdefault(
            "posteriordb" if self.data_directory else "simulated", {}
        ).setdefault(name, {})
        if label not in results:
            results[label] = measure()
            if self._path:
                self._path.write_text(json.dumps(self._saved, indent=1))
        return results[label]
