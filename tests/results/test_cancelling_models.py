"""Forms of one model that round differently must open each other's fits, and still refuse other data."""

import numpy as np
import pandas as pd
import pytest
from result_models import Y, make_fit
from scipy import special

import fastelbo as fe
from fastelbo import distributions as dist

NOISE = np.random.default_rng(0).normal(size=50)
SD = len(NOISE) ** -0.5


@pytest.fixture
def to_memmap(tmp_path_factory):
    def save_as_memmap(array):
        np.save(path := tmp_path_factory.mktemp("map") / "y.npy", array)
        return np.load(path, mmap_mode="r")

    return save_as_memmap


def sample_latent(scale=100):
    return fe.sample("z", dist.Normal(np.zeros(1), scale))


def make_factor_model(terms, y):
    return fe.Model(lambda y: fe.factor("y", terms(sample_latent(), y)), y)


def make_count_models(noise, to_memmap):
    y = np.round(1e11 + 1e11**0.5 * noise)
    return fe.MeanField(np.log([y.mean()]), [SD / 1e11**0.5]), [
        fe.Model(lambda y: fe.sample("y", dist.Poisson(np.exp(sample_latent())), obs=y), y),
        make_factor_model(lambda z, y: y * z - np.exp(z) - special.gammaln(y + 1), to_memmap(y)),
        make_factor_model(lambda z, y: y.sum() * z - len(y) * np.exp(z) - special.gammaln(y + 1).sum(), y),
    ]


def make_timestamp_models(noise, to_memmap):
    def shifted(y):
        fe.sample("y", dist.Normal(1e13 + sample_latent(), 1), obs=y)

    y = 1e13 + noise
    return fe.MeanField([noise.mean()], [SD]), [
        fe.Model(shifted, y),
        fe.Model(shifted, to_memmap(y)),
        fe.Model(lambda y: fe.sample("y", dist.Normal(sample_latent(), 1), obs=y), y - 1e13),
    ]


def make_centred_models(noise, to_memmap):
    def centred(frame, rounding):
        fe.sample("y", dist.Normal(sample_latent(), 1), obs=frame["t"] - (frame["t"].mean() + rounding))

    frame = pd.DataFrame({"t": 1.7e12 + noise, "label": "a", "day": pd.Timestamp("2020-01-01")})
    return fe.MeanField([0], [SD]), [fe.Model(centred, frame, ulps * np.spacing(1.7e12)) for ulps in (0, 2)]


def make_offset_models(noise, to_memmap):
    def make_opaque_density(offset):
        def f(z):
            value = (offset - 0.5 * np.sum((noise - z) ** 2)) - offset
            return value + dist.Normal(0, 100).log_prob(z[0]), np.sum(noise - z) - z / 1e4

        return fe.from_gradient(f, 1)

    return fe.MeanField([noise.mean()], [SD]), [
        make_factor_model(lambda z, y: -0.5 * (y - z) ** 2, noise),
        make_factor_model(lambda z, y: (1e12 - 0.5 * (y - z) ** 2) - 1e12, noise),
        make_opaque_density(0),
        make_opaque_density(1e13),
    ]


@pytest.mark.parametrize(
    "forms", [make_count_models, make_timestamp_models, make_centred_models, make_offset_models]
)
def test_each_form_opens_the_others_fits_but_not_with_a_changed_row(forms, to_memmap, tmp_path):
    q, models = forms(NOISE, to_memmap)
    _, others = forms(np.append(NOISE[:-1], 3), to_memmap)
    for saved, other in zip(models, others, strict=True):
        make_fit(saved, q).save(tmp_path / "fit")
        assert all(fe.load(tmp_path / "fit", model).converged for model in models)
        with pytest.raises(fe.ModelError):
            fe.load(tmp_path / "fit", other)


def test_huge_data_do_not_hide_a_changed_prior(tmp_path):
    def model(y, scale):
        fe.sample("y", dist.Normal(1e12 + sample_latent(scale), 1), obs=y)

    make_fit(fe.Model(model, 1e12 + Y, 100), fe.MeanField([0], [1])).save(tmp_path / "fit")
    with pytest.raises(fe.ModelError, match="site 'z'"):
        fe.load(tmp_path / "fit", fe.Model(model, 1e12 + Y, 100.1))


def test_the_limits_in_a_formula_are_not_taken_for_huge_data(tmp_path):
    def model(y):
        fe.sample("y", dist.StudentT(3, fe.sample("z", dist.Beta(2, 2)), 1), obs=y)

    make_fit(fe.Model(model, Y), fe.MeanField([0], [1])).save(tmp_path / "fit")
    with pytest.raises(fe.ModelError, match="site 'y'"):
        fe.load(tmp_path / "fit", fe.Model(model, Y + 1e-3))


def test_a_value_may_round_as_coarsely_as_its_bounds(tmp_path):
    def model(high):
        fe.sample("y", dist.Normal(fe.sample("z", dist.Uniform(-1e12, high)), 1), obs=Y)

    make_fit(fe.Model(model, 1e12), fe.MeanField([1e-12], [1e-12])).save(tmp_path / "fit")
    assert fe.load(tmp_path / "fit", fe.Model(model, 1e12 + 5e-4)).converged
    with pytest.raises(fe.ModelError, match="support of site 'z'"):
        fe.load(tmp_path / "fit", fe.Model(model, 1e12 + 1))


def test_a_q_that_reaches_past_the_support_is_probed_inside_it(to_memmap, tmp_path):
    def model(y):
        fe.sample("y", dist.Normal(np.sqrt(1 - sample_latent() ** 2), 1), obs=y)

    make_fit(fe.Model(model, to_memmap(Y)), fe.MeanField([0], [100])).save(tmp_path / "fit")
    assert fe.load(tmp_path / "fit", fe.Model(model, Y)).converged
    with pytest.raises(fe.ModelError):
        fe.load(tmp_path / "fit", fe.Model(model, to_memmap(Y + 1)))
