"""pytest-benchmark groups: each call beside the NumPy reference, and beside the peers that are installed.

A round is one call from Python, so here the peers pay for their dispatch, and NumPyro takes all its
draws in one batch. `python -m benchmarks` is the strict comparison.
"""

from functools import cache, partial

import pytest

import fastelbo as fe
from fastelbo import reference

from . import peers, workloads

DRAWS = 64
FAMILIES = {"meanfield": workloads.make_meanfield, "fullrank": workloads.make_fullrank}


@cache
def load_model(name):
    return workloads.load_workload(name).model()


@cache
def load_peer(peer, name):
    if peer not in peers.list_peers(name):
        pytest.skip(f"{peer} is not installed")
    return peers.build_peer(peer, name, workloads.load_workload(name), load_model(name))


def run_benchmark(benchmark, group, call):
    call()  # may compile
    benchmark.group = group
    benchmark(call)


@pytest.mark.parametrize("library", ["fastelbo", "reference", "NumPyro", "stanli"])
@pytest.mark.parametrize("name", workloads.NAMES)
def test_log_density_and_grad(benchmark, name, library):
    model = load_model(name)
    points = workloads.make_probe_points(model.dim)
    if library == "fastelbo":
        call = partial(model.log_density_and_grad, points[0])
    elif library == "reference":
        call = partial(reference.log_density_and_grad, model, points[0])
    else:
        call = partial(load_peer(library, name).make_point_loop(points), 1)
    run_benchmark(benchmark, f"log density and gradient at one point: {name}", call)


@pytest.mark.parametrize("library", ["fastelbo", "reference"])
@pytest.mark.parametrize("dim", [10, 1000])
@pytest.mark.parametrize("family", FAMILIES)
def test_sample(benchmark, family, dim, library):
    q = FAMILIES[family](dim)
    sample = q.sample if library == "fastelbo" else partial(reference.sample, q)
    run_benchmark(benchmark, f"{DRAWS} draws: {family}, {dim} latents", partial(sample, DRAWS, seed=0))


@pytest.mark.parametrize("library", ["fastelbo", "reference", "NumPyro", "stanli"])
@pytest.mark.parametrize("name", workloads.NAMES)
def test_elbo_and_grad(benchmark, name, library):
    model = load_model(name)
    q = workloads.make_meanfield(model.dim)
    if library == "NumPyro":
        call = partial(load_peer(library, name).make_elbo_loop(q, DRAWS), 1)
    elif library == "stanli":
        call = partial(
            load_peer(library, name).make_point_loop(workloads.make_probe_points(model.dim)), DRAWS
        )
    else:
        module = fe if library == "fastelbo" else reference
        call = partial(module.elbo_and_grad, model, q, draws=DRAWS, seed=0)
    run_benchmark(benchmark, f"ELBO and gradient at {DRAWS} draws: {name}", call)
