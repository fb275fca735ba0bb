"""Sites, plates, coordinates and the errors that a model raises before any kernel runs."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference
from fastelbo.distributions import constraints

NAN = np.nan


def normal_mean_model(y, mask=True):
    z = fe.sample("z", dist.Normal(0, 1))
    fe.sample("y", dist.Normal(z, 1).mask(mask), obs=y)


def regression_model(x, y, mask=True):
    slope = fe.sample("slope", dist.Normal(0, 1))
    fe.sample("y", dist.Normal(np.exp(slope * x), 1).mask(mask), obs=y)


def bounded_model():
    top = fe.sample("top", dist.Exponential(1.0))
    with fe.plate("group", 2):
        inner = fe.sample("inner", dist.Uniform(0.0, top))
        fe.sample("shares", dist.Dirichlet(np.ones(3)))
        fe.deterministic("gap", top - inner)


def test_density_includes_constants_and_jacobians():
    z = np.random.default_rng(0).normal(size=3)

    def model(y):
        top = fe.sample("top", dist.Exponential(1.0))
        inner = fe.sample("inner", dist.Uniform(0.0, top), sample_shape=(2,))
        fe.sample("y", dist.Normal(inner, top), obs=y)
        fe.factor("extra", -inner)

    top, share = np.exp(z[0]), stats.logistic.cdf(z[1:])
    expected = stats.expon.logpdf(top) + z[0] + np.log(share * (1 - share)).sum() - (top * share).sum()
    expected += stats.norm.logpdf([[1, 2], [3, 4]], top * share, top).sum()
    assert fe.Model(model, [[1, 2], [3, 4]]).log_density(z) == pytest.approx(expected, rel=1e-12)


def test_constrain_and_unconstrain_invert_each_other():
    model = fe.Model(bounded_model)
    assert model.site_shapes == {"top": (), "inner": (2,), "shares": (2, 2)}
    z = np.random.default_rng(0).normal(size=(5, model.dim))
    values = model.constrain(z)
    assert {name: x.shape for name, x in values.items()} == {
        "top": (5,),
        "inner": (5, 2),
        "shares": (5, 2, 3),
        "gap": (5, 2),
    }
    np.testing.assert_allclose(values["gap"], values["top"][:, None] - values["inner"])
    np.testing.assert_allclose(model.unconstrain(values), z)
    np.testing.assert_allclose(model.unconstrain(model.constrain(z[0])), z[0])


def test_unconstrain_fills_missing_sites_from_the_default():
    model = fe.Model(bounded_model)
    default = np.array([np.log(4), 9, 9, 1, 2, 3, 4])
    np.testing.assert_allclose(
        model.unconstrain({"inner": [2, 2]}, default), [np.log(4), 0, 0, 1, 2, 3, 4], atol=1e-15
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"top": -1.0}, "'top' is not strictly inside"),
        ({"top": 1.0, "inner": [0.5, 2.0]}, "'inner' is not strictly inside"),
        ({"shares": np.full((2, 3), 0.2)}, "'shares' is not strictly inside"),
        ({"inner": [0.1, 0.2, 0.3]}, r"'inner' has shape \(2,\)"),
        ({"typo": 1.0}, "no site 'typo'"),
        ({"top": [1.0, 2.0], "inner": np.full((3, 2), 0.1)}, "different numbers of draws"),
    ],
)
def test_unconstrain_names_the_bad_site(values, message):
    with pytest.raises(fe.ModelError, match=message):
        fe.Model(bounded_model).unconstrain(values, np.zeros(7))


def test_plates_expand_and_name_their_axes():
    def model():
        rows, columns = fe.plate("row", 2, dim=-2), fe.plate("column", 3)
        with rows:
            fe.sample("a", dist.Normal(0, 1))
        with rows, columns as index:
            fe.sample("b", dist.Normal(index[:, None] * np.ones(4), 1).to_event(1))

    sites = fe.Model(model).sites
    assert (sites["a"].shape, sites["a"].dims) == ((2, 1), ("row", None))
    assert (sites["b"].shape, sites["b"].dims) == ((2, 3, 4), ("row", "column", None))


def make_observed_model(parameters, observations, *plates):
    def model():
        z = fe.sample("z", dist.Normal(0, 1))
        for size, dim in plates:
            fe.plate(f"plate{dim}", size, dim=dim).__enter__()
        fe.sample("y", dist.Bernoulli(logits=z + np.zeros(parameters)), obs=np.ones(observations))

    return fe.Model(model)


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (((3,), (3,)), (3,)),
        (((3,), (5, 3)), (5, 3)),
        (((3, 1), (3, 4)), (3, 4)),
        (((3,), ()), (3,)),
        (((), (5, 3), (3, -1)), (5, 3)),
        (((2, 1), (3,), (2, -2), (3, -1)), (2, 3)),
    ],
)
def test_observations_may_broadcast_parameters(case, shape):
    assert make_observed_model(*case).sites["y"].log_prob.shape == shape


@pytest.mark.parametrize(
    "case",
    [
        ((3,), (3, 1)),
        ((3, 1), (3,)),
        ((3,), (4,)),
        ((3, 3), (3,)),
        ((3,), (1,)),
        ((3,), (3, 1), (3, -1)),
        ((3, 1), (3,), (3, -1)),
        ((), (4,), (3, -1)),
        ((), (4,), (1, -1)),
        ((4,), (4,), (3, -1)),
    ],
)
def test_mismatched_shapes_are_refused(case):
    with pytest.raises(fe.ModelError, match=r"site 'y'.*shape"):
        make_observed_model(*case)


def test_the_shape_error_names_both_shapes():
    with pytest.raises(fe.ModelError, match=r"'y'.*\(3, 1\).*\(3,\)"):
        make_observed_model((3,), (3, 1))


def conflicting_plates():
    first, second = fe.plate("a", 2), fe.plate("b", 2)
    with first, second:
        pass


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda: [fe.sample("x", dist.Normal(0, 1)) for _ in range(2)], "'x'.*used twice"),
        (lambda: fe.sample("x", dist.Normal(0, [1, 0])), "'x'.*scale"),
        (lambda: fe.sample("y", dist.Uniform(0, 5), obs=[1, 7]), "'y'.*7"),
        (lambda: fe.sample("y", dist.Poisson(2), obs=[1, 0.5]), "'y'.*0.5"),
        (lambda: fe.sample("y", dist.Normal(0, 1), obs=["a"]), "'y'.*real numbers"),
        (lambda: normal_mean_model([1, NAN, 3]), "'y'.*row 1"),
        (lambda: regression_model([1, 2, NAN], [1, 2, 3]), "'y'.*NaN.*row 2"),
        (lambda: regression_model([np.inf, 2, 3], [1, 2, 3]), "'y'.*infinite.*row 0"),
        (lambda: regression_model(np.ma.array([1, 2], mask=[0, 1]), [1, 2]), "'y'.*masked.*row 1"),
        (
            lambda: fe.factor("f", (fe.sample("x", dist.Normal(0, 1)) * np.array([1, NAN])).sum()),
            "'f'.*row 1",
        ),
        (lambda: fe.plate("rows", 2.5), "'rows'.*integer"),
        (conflicting_plates, "'a' and 'b'"),
    ],
)
def test_errors_name_their_site(f, message):
    with pytest.raises(fe.ModelError, match=message):
        fe.Model(f)


def test_sites_need_a_model():
    with pytest.raises(fe.ModelError, match="outside a model"):
        normal_mean_model([1.0])


def test_an_unobserved_count_has_no_density():
    model = fe.Model(lambda: fe.sample("k", dist.Poisson(fe.sample("rate", dist.Exponential(1)))))
    with pytest.raises(fe.ModelError, match="'k' cannot be summed out"):
        model.log_density([0.0])


@pytest.mark.parametrize(
    "data",
    [
        ([1, NAN, 3], [True, False, True]),
        (np.ma.masked_invalid([1, NAN, 3]),),
        (np.ma.array([1, -999, 3], mask=[0, 1, 0]),),
    ],
)
def test_masked_observations_drop_out(data):
    estimate, gradient = fe.elbo_and_grad(
        fe.Model(normal_mean_model, *data), fe.MeanField([4 / 3], [3**-0.5]), draws=8, seed=0, estimator="stl"
    )
    assert estimate.value == pytest.approx(-4.720517, abs=1e-6)
    np.testing.assert_allclose([gradient.loc, gradient.scale], 0, atol=1e-12)


def test_missing_covariates_of_masked_rows_have_no_effect():
    expected = reference.log_density_and_grad(fe.Model(regression_model, [1, 3], [2, 4]), [0.3])
    model = fe.Model(
        regression_model, np.ma.array([1, 0, 3], mask=[0, 1, 0]), [2, NAN, 4], [True, False, True]
    )
    for value, gradient in model.log_density_and_grad([0.3]), reference.log_density_and_grad(model, [0.3]):
        np.testing.assert_allclose([value, *gradient], [expected[0], *expected[1]])


def test_partly_masked_events():
    y = np.ma.array([[1.0, 2.0], [3.0, 4.0]], mask=[[0, 1], [0, 0]])

    def model(make):
        fe.sample("y", make(fe.sample("z", dist.Normal(0, 1)) * np.ones(2)), obs=y)

    terms = fe.Model(model, lambda z: dist.Normal(z, 1).to_event(1)).log_likelihood({"z": 0.0})["y"]
    np.testing.assert_allclose(terms, [stats.norm.logpdf(1), stats.norm.logpdf([3, 4]).sum()])
    with pytest.raises(fe.ModelError, match=r"'y'.*only part.*row 0"):
        fe.Model(model, lambda z: dist.MultivariateNormal(z, np.eye(2)))


def test_obs_mask_imputes_only_what_is_missing():
    def model(x):
        rate = fe.sample("rate", dist.Exponential(1))
        fe.factor("use", -fe.sample("x", dist.Exponential(rate), obs=x, obs_mask=~np.isnan(x)) @ np.arange(3))

    imputing = fe.Model(model, [1.0, NAN, 3.0])
    assert imputing.site_shapes == {"rate": (), "x_unobserved": (1,)}
    z = imputing.unconstrain({"rate": 0.5, "x_unobserved": [2.0]})
    np.testing.assert_allclose(imputing.constrain(z)["x"], [1, 2, 3])
    expected = -0.5 + stats.expon.logpdf([1, 2, 3], scale=2).sum() + z.sum() - 8
    assert imputing.log_density(z) == pytest.approx(expected)


@pytest.mark.parametrize("rows", [0, 1])
def test_few_rows(rows):
    def model(y):
        z = fe.sample("z", dist.Normal(0, 1))
        with fe.plate("row", len(y)):
            fe.sample("y", dist.Normal(z + fe.sample("local", dist.HalfNormal(1)), 1), obs=y)

    built = fe.Model(model, [2.0] * rows)
    z = np.zeros(1 + rows)
    expected = stats.norm.logpdf(0) + rows * (stats.halfnorm.logpdf(1) + stats.norm.logpdf(1))
    assert built.log_density_and_grad(z)[0] == pytest.approx(expected)
    assert built.constrain(z)["local"].shape == (rows,)
    np.testing.assert_array_equal(built.unconstrain(built.constrain(z)), z)


def test_a_model_without_latents_has_its_likelihood_as_density():
    model = fe.Model(lambda: fe.sample("y", dist.Normal(0, 1), obs=[1.0, 2.0]))
    assert (model.dim, model.constrain([])) == (0, {})
    for value in model.log_density([]), reference.log_density_and_grad(model, [])[0]:
        assert value == pytest.approx(stats.norm.logpdf([1, 2]).sum())


def test_any_text_can_be_a_name():
    name = "a'\"\n<b>{x}\\"
    model = fe.Model(lambda: fe.sample(name, dist.Normal(0, 1)))
    assert model.log_density([0.0]) == pytest.approx(stats.norm.logpdf(0))
    assert list(model.constrain([0.0])) == [name]
    assert len(str(model).splitlines()) == 3


def test_printing_shows_sites_shapes_and_supports():
    row = str(fe.Model(bounded_model)).splitlines()[4]
    assert row.split() == ["shares", "latent", "(group=2,", "3)", "Dirichlet", "simplex"]


def test_a_nan_density_is_traced_to_its_site():
    def model():
        scale = fe.sample("scale", dist.ImproperUniform(constraints.real, (), (2,)))
        fe.sample("y", dist.Normal(0, scale), obs=[1.0, 2.0])
        fe.factor("root", np.arccos(2 - scale[0]) * (scale[0] - 1))

    with pytest.raises(fe.ModelError, match=r"site 'y' is nan at row 1.*scale"):
        reference.log_density(fe.Model(model), [2.0, -1.0])
    with pytest.raises(fe.ModelError, match="site 'root' has a gradient of nan in 'scale' at row 0"):
        reference.log_density_and_grad(fe.Model(model), [1.0, 1.0])


def test_models_pickle():
    model = fe.Model(normal_mean_model, np.ma.array([1, 2, 3], mask=[0, 1, 0]))
    value = model.log_density([0.5])
    assert pickle.loads(pickle.dumps(model)).log_density([0.5]) == value


def test_threads_build_models_independently():
    def value(y):
        return reference.log_density(fe.Model(normal_mean_model, [y] * 3), [0.0])

    with ThreadPoolExecutor(8) as pool:
        values = list(pool.map(value, range(40)))
    np.testing.assert_allclose(values, stats.norm.logpdf(0) + 3 * stats.norm.logpdf(range(40)))
