import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from random_programs import make_random_program

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference


def get_structural_pattern(model):
    terms = model.find_interactions().astype(int)
    return (terms.T @ terms).toarray() > 0


def compute_hessian_pattern(model):
    z = np.random.default_rng(0).normal(size=model.dim)
    _, gradients = reference.log_density_and_grad(model, np.vstack([z, z + 0.01 * np.eye(model.dim)]))
    return np.abs(gradients[1:] - gradients[0]) > 1e-10 * np.abs(gradients).max()


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_the_pattern_covers_the_hessian(seed):
    program, dim = make_random_program(seed, 6)
    assume(dim < 200)
    model = fe.from_log_density(program, dim)
    assert not (compute_hessian_pattern(model) & ~get_structural_pattern(model)).any()


def test_the_pattern_of_a_hierarchy_and_a_chain_is_exact():
    rng = np.random.default_rng(1)
    group, y = np.arange(60) % 12, rng.normal(size=60)

    def model():
        precision = fe.sample("precision", dist.Gamma(2, 2))
        chain = fe.sample("chain", dist.Normal(np.zeros(12), 10))
        fe.factor("smooth", -0.5 * precision * np.sum(np.diff(chain) ** 2))
        dummies = np.eye(12)[group] @ fe.sample("effect", dist.Normal(np.zeros(12), 1))
        fe.sample("y", dist.StudentT(4, chain[group] + dummies, 1), obs=y)

    np.testing.assert_array_equal(
        get_structural_pattern(fe.Model(model)), compute_hessian_pattern(fe.Model(model))
    )
