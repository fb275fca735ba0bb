"""Requests too large to serve are refused with advice, before they allocate memory."""

import contextlib
import tracemalloc

import fault_cases as cases
import numpy as np
import pytest

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference
from fastelbo.compiler import program
from fastelbo.compiler.cpu import jit

HUGE, MILLION = 10**12, 10**6


def sample_normals(size):
    return fe.sample("x", dist.Normal(0, 1).expand([size]))


def long_loop():
    x = sample_normals(1)
    for _ in range(MILLION):
        x = x * 1.01


def site_for_each_row():
    for row in range(MILLION):
        fe.deterministic(f"y{row}", 1.0)


def loop_over_groups(groups):
    x = sample_normals(5)
    for _ in range(groups):
        x = np.tanh(x + x.sum())
    fe.factor("last", x)


def column_against_row():
    x = sample_normals(MILLION)
    fe.factor("pairs", -np.abs(x[:, None] - x))


def huge_scan():
    fe.factor("last", fe.scan(lambda x, _: (np.tanh(x), None), sample_normals(1), None, length=HUGE)[0])


def plated_model(*plates, prior=None, obs=None):
    with contextlib.ExitStack() as stack:
        for k, plate in enumerate(plates):
            stack.enter_context(fe.plate(f"plate{k}", **plate))
        fe.sample("x", prior or dist.Normal(0, 1), obs=obs)


def compute_gradient(*function_and_data):
    model = fe.Model(*function_and_data)
    return model.log_density_and_grad(np.zeros((2, model.dim)))


REQUESTS = {
    "fit": (lambda m, q: fe.fit(fe.Model(sample_normals, MILLION), family="fullrank"), "'lowrank'"),
    "FullRank": (
        lambda m, q: fe.FullRank(np.zeros(MILLION), np.broadcast_to(1.0, (MILLION, MILLION))),
        "low-rank",
    ),
    "elbo": (lambda m, q: fe.elbo(m, q, draws=HUGE), "short run"),
    "gradient": (lambda m, q: fe.elbo_and_grad(m, q, draws=10**30), "short run"),
    "guide": (lambda m, q: fe.elbo(m, fe.Guide(cases.grouped_guide), draws=HUGE), "short run"),
    "iw_elbo": (lambda m, q: fe.iw_elbo(m, q, k=HUGE), "short run"),
    "chi_square_bound": (lambda m, q: fe.chi_square_bound(m, q, draws=HUGE), "short run"),
    "elbo_terms": (lambda m, q: fe.elbo_terms(m, q, draws=HUGE), "short run"),
    "sample": (lambda m, q: q.sample(10**9), "smaller calls"),
    "reference": (lambda m, q: reference.elbo(m, q, draws=10**9), "smaller calls"),
    "prior_predictive": (lambda m, q: m.prior_predictive(10**9), "fewer draws"),
    "operations": (lambda m, q: fe.Model(long_loop), "fe.scan"),
    "sites": (lambda m, q: fe.Model(site_for_each_row), "fe.plate"),
    "plate": (lambda m, q: fe.Model(plated_model, {"size": HUGE}), "sizes of plates"),
    "nested plates": (
        lambda m, q: fe.Model(plated_model, *[{"size": MILLION}] * 2, obs=1.0),
        "sizes of plates",
    ),
    "plate's dim": (lambda m, q: fe.Model(plated_model, {"size": 2, "dim": -HUGE}), "not its size"),
    "event": (lambda m, q: fe.Model(plated_model, prior=dist.LKJCholesky(MILLION)), "site 'x'"),
    "expand": (lambda m, q: fe.Model(sample_normals, HUGE), "site 'x'"),
    "sample_shape": (
        lambda m, q: fe.Model(lambda: fe.sample("x", dist.Bernoulli(0.5), sample_shape=(HUGE,))),
        "sample_shape",
    ),
    "latents": (lambda m, q: fe.Model(sample_normals, 2 * 10**9), "share them"),
    "from_log_density": (lambda m, q: fe.from_log_density(np.sum, HUGE), "dimensions"),
    "from_gradient": (lambda m, q: fe.from_gradient(lambda z: (0.0, z), HUGE), "dimensions"),
    "broadcast": (lambda m, q: compute_gradient(column_against_row), "broadcasts"),
    "scan": (lambda m, q: compute_gradient(huge_scan), "steps for each draw"),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_request_is_refused_with_advice(name):
    (request, advice), model = REQUESTS[name], cases.make_model()
    tracemalloc.start()
    try:
        with pytest.raises(fe.LimitError, match=advice):
            request(model, cases.make_standard_normal(model))
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


def test_a_kernel_that_would_take_minutes_is_never_compiled(monkeypatch):
    before = jit.get_compilation_count()
    with pytest.raises(fe.LimitError, match=r"operations on arrays and take minutes.*fe\.scan"):
        compute_gradient(loop_over_groups, 1000)
    monkeypatch.setattr(program, "MAX_LOOPS", 20)
    with pytest.raises(fe.LimitError, match="loops and take minutes"):
        compute_gradient(loop_over_groups, 50)
    monkeypatch.setattr(program, "MAX_LINES", 100)
    with pytest.raises(fe.LimitError, match="lines and take minutes"):
        compute_gradient(loop_over_groups, 50)
    assert jit.get_compilation_count() == before
