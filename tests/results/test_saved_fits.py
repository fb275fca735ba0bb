import dataclasses
import functools
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from result_models import (
    CHECKPOINTS,
    FAMILIES,
    KINDS,
    SAVED,
    Y,
    compute_groups_posterior,
    decoder,
    encoder,
    groups,
    make_fit,
    mixture,
    standard_normal,
    unit,
)
from scipy import special

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.fitting.outcome import DROPPED_CORRELATIONS


@pytest.fixture(scope="module")
def fit():
    return fe.fit(fe.Model(groups, Y), family="sparse", seed=0)


@pytest.fixture
def path(fit, tmp_path):
    fit.save(tmp_path / "groups.fit")
    return tmp_path / "groups.fit"


def replace_member(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, change(content) if member == name else content)


def edit_header(path, **fields):
    replace_member(path, "header.json", lambda text: json.dumps(json.loads(text) | fields))


def assert_same(first, second):
    np.testing.assert_equal(first.q.parameters, second.q.parameters)
    np.testing.assert_equal(vars(first.trace), vars(second.trace))
    for name in ("family", "converged", "reason", "message", "gradient_evaluations", "_seed"):
        assert getattr(first, name) == getattr(second, name)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("callback", [None, lambda step: True])
def test_round_trip(family, callback, tmp_path):
    fit = fe.fit(fe.Model(groups, Y), family=family, callback=callback)
    fit.save(str(tmp_path / "fit"))
    loaded = fe.load(tmp_path / "fit", fe.Model(groups, Y.copy()))
    assert_same(loaded, fit)
    assert loaded.elbo == fit.elbo and str(loaded.summary()) == str(fit.summary())
    assert [file.name for file in tmp_path.iterdir()] == ["fit"]


@pytest.mark.parametrize("family", FAMILIES)
def test_files_of_format_1_open(family):
    fit = fe.load(SAVED / f"{family}-v1.fit", fe.Model(groups, Y))
    mean, covariance, _ = compute_groups_posterior(Y)
    variances = 1 / np.diag(np.linalg.inv(covariance)) if family == "meanfield" else np.diag(covariance)
    assert (fit.family, fit.converged) == (family, True)
    np.testing.assert_allclose(fit.q.mean, mean, atol=0.01)
    np.testing.assert_allclose(fit.q.sd, np.sqrt(variances), rtol=0.01)


def test_a_corrected_fit_of_format_2_opens():
    fit = fe.load(SAVED / "corrected-v2.fit", fe.Model(lambda: fe.sample("x", dist.Exponential(1))))
    with np.load(SAVED / "corrected-v2.fit") as members:
        np.testing.assert_array_equal(fit.correction.points, members["correction/points"])
    assert (fit.correction.method, fit.verdict) == ("hmc", "")
    assert fit.summary()["x"].q95 == pytest.approx(-np.log(0.05), rel=0.08)
    assert fit.sample(10_000, seed=0)["x"].mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_files_of_every_kind_of_model_load_all_members(kind):
    path = SAVED / f"{kind}-v1.fit"
    with np.load(path) as archive:
        fit, members = fe.load(path, *KINDS[kind]()), dict(archive)
    names = json.loads(members["header.json"])["params"]
    np.testing.assert_equal(fit.params, {name: members[f"params/{k}"] for k, name in enumerate(names)})
    np.testing.assert_equal(fit.trace.elbo, members["trace/elbo"])
    assert set(fit.sample(2, seed=0)) >= set(fit.model.site_shapes)


def test_the_format_1_message_about_dropped_correlations_reaches_the_verdict(fit, path):
    shutil.copy(SAVED / "sparse-v1.fit", path)
    sentence = "The model has more correlations than q can afford to hold, so some SDs may be too small."
    edit_header(path, message=f"It converged. {sentence}")
    assert "SDs may be too small" in fe.load(path, fit.model).verdict


@pytest.mark.parametrize("dropped", [False, True])
def test_the_flag_for_dropped_correlations_is_saved_and_decides_the_verdict(fit, path, dropped):
    message = "" if dropped else DROPPED_CORRELATIONS
    outcome = dataclasses.replace(fit._outcome, message=message, dropped_correlations=dropped)
    fe.Fit(fit.model, outcome, seed=0).save(path)
    assert ("SDs may be too small" in fe.load(path, fit.model).verdict) == dropped


def test_a_guide_opens_however_it_is_drawn_from(monkeypatch):
    def draw_log_gamma(noise, concentration, shape):
        return np.log(concentration) + noise.standard_normal((3, *shape)).sum(axis=0)

    monkeypatch.setattr("fastelbo.approximations.guides.draws.NoiseSource.log_gamma", draw_log_gamma)
    assert fe.load(SAVED / "guide-v1.fit", *KINDS["guide"]()).family == "guide"


@pytest.mark.parametrize(
    ("model", "guide", "cause"),
    [
        (lambda: fe.Model(decoder, Y[::-1].reshape(2, 2)), encoder, "this model"),
        (lambda: fe.Model(decoder, Y.reshape(2, 2), rate=2.01), encoder, "this model"),
        (lambda: KINDS["guide"]()[0], functools.partial(encoder, spread=0.51), "this guide.*'code'"),
    ],
)
def test_a_guided_fit_of_another_model_or_guide_is_refused(model, guide, cause):
    with pytest.raises(fe.ModelError, match=cause):
        fe.load(SAVED / "guide-v1.fit", model(), guide)


def test_a_discrete_sum_opens_wherever_its_terms_are_put():
    def marginalised_mixture(y):
        means = fe.sample("means", dist.Normal(np.array([-1.0, 2.0]), 1))
        terms = dist.Normal(means, 1).log_prob(y[:, None]) + np.log([0.6, 0.4])
        fe.factor("summed", special.logsumexp(terms, axis=1))

    assert fe.load(SAVED / "mixture-v1.fit", fe.Model(marginalised_mixture, Y)).converged
    with pytest.raises(fe.ModelError, match="log density has changed"):
        fe.load(SAVED / "mixture-v1.fit", fe.Model(mixture, Y + 0.001))


def test_data_may_move_between_memory_and_a_memory_map(tmp_path):
    np.save(tmp_path / "y.npy", Y)
    models = fe.Model(unit, Y), fe.Model(unit, np.load(tmp_path / "y.npy", mmap_mode="r"))
    for first, second in models, models[::-1]:
        make_fit(first, fe.MeanField([0.5], [0.4])).save(tmp_path / "fit")
        assert fe.load(tmp_path / "fit", second).q.mean[0] == 0.5


def test_rounding_that_cancellation_magnifies_is_allowed_for(tmp_path):
    counts = np.round(1e11 + 3e5 * np.random.default_rng(0).normal(size=50))

    def naive(z):
        return np.sum(counts * z - np.exp(z) - special.gammaln(counts + 1)), counts - np.exp(z)

    def accurate(counts):
        return fe.from_log_density(lambda z: dist.Poisson(np.exp(z)).log_prob(counts).sum(), 50)

    make_fit(fe.from_gradient(naive, 50), fe.MeanField(np.log(counts), counts**-0.5)).save(tmp_path / "fit")
    assert fe.load(tmp_path / "fit", accurate(counts)).converged
    with pytest.raises(fe.ModelError):
        fe.load(tmp_path / "fit", accurate(counts + 1e5))


def test_a_density_up_to_a_constant_may_drop_other_constants(tmp_path):
    def make_shifted_density(constant, centre=0.0):
        model = fe.from_gradient(lambda z: (constant + standard_normal(z - centre)[0], centre - z), 2)
        model.up_to_constant = True
        return model

    make_fit(make_shifted_density(0), fe.MeanField([0, 0], [1, 1])).save(tmp_path / "fit")
    assert fe.load(tmp_path / "fit", make_shifted_density(7)).converged
    with pytest.raises(fe.ModelError, match="log density has changed"):
        fe.load(tmp_path / "fit", make_shifted_density(0, centre=0.001))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoints_of_format_1_resume(name, tmp_path):
    path, (model, options) = shutil.copy(SAVED / f"{name}-v1.checkpoint", tmp_path), CHECKPOINTS[name]()
    with np.load(path) as members:
        before = members["trace"][:, 2]
    fit = fe.fit(model, checkpoint=path, callback=lambda step: True, **options)
    assert len(before) > 0
    np.testing.assert_array_equal(fit.trace.elbo[: len(before)], before)


def test_load_rejects_a_checkpoint(tmp_path):
    model = fe.Model(unit, Y)
    fe.fit(model, batch_size=2, seed=0, checkpoint=tmp_path / "state", callback=lambda step: True)
    with pytest.raises(ValueError, match="is a checkpoint"):
        fe.load(tmp_path / "state", model)


def pair(x=(1.0, 2.0), y=(0.5, 0.7), high=1.0, names="ab", shape=(), extra=None):
    sites = {name: fe.sample(name, dist.Uniform(0, high).expand(shape)) for name in names}
    fe.sample("y", dist.Normal(np.sum(sites["a"]) * np.array(x), 1), obs=np.array(y))
    if extra:
        extra("extra", -np.sum(sites["a"]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"names": "a"}, "it now has no site 'b'"),
        ({"extra": fe.factor}, "it had no site 'extra'"),
        ({"names": "ba"}, "another order"),
        ({"shape": (1,)}, r"site 'a' was latent with shape \(\), but is now latent with shape \(1,\)"),
        ({"x": [1.0], "y": [0.5]}, "site 'y' was observed with shape"),
        ({"y": [0.5, 0.7001]}, "data or distribution of site 'y'"),
        ({"y": [0.7, 0.5]}, "data or distribution of site 'y'"),
        ({"x": [1.0, 2.001]}, "data or distribution of site 'y'"),
        ({"high": 2.0}, "support of site 'a'"),
    ],
)
def test_another_model_is_refused(change, cause, tmp_path):
    make_fit(fe.Model(pair), fe.MeanField([0, 0], [1, 1])).save(tmp_path / "fit")
    with pytest.raises(fe.ModelError, match=cause):
        fe.load(tmp_path / "fit", fe.Model(pair, **change))


@pytest.mark.parametrize("change", [{"extra": fe.deterministic}, {"y": np.float32([0.5, 0.7])}])
def test_changes_that_preserve_the_posterior_are_accepted(change, tmp_path):
    make_fit(fe.Model(pair), fe.MeanField([3, 0], [1, 1])).save(tmp_path / "fit")
    assert fe.load(tmp_path / "fit", fe.Model(pair, **change)).q.mean[0] == 3


def test_one_changed_row_in_a_million_is_noticed(tmp_path):
    y = np.random.default_rng(0).normal(size=1_000_000)
    make_fit(fe.Model(unit, y), fe.MeanField([0], [0.001])).save(tmp_path / "fit")
    y[123] = -y[123] + 0.5
    with pytest.raises(fe.ModelError, match="site 'y'"):
        fe.load(tmp_path / "fit", fe.Model(unit, y))


def test_opaque_densities_are_checked_too(tmp_path):
    fe.fit(fe.from_gradient(standard_normal, 2), seed=0).save(tmp_path / "fit")
    assert fe.load(tmp_path / "fit", fe.from_gradient(standard_normal, 2)).converged
    with pytest.raises(fe.ModelError, match="log density has changed"):
        fe.load(tmp_path / "fit", fe.from_gradient(lambda z: standard_normal(z - 0.01), 2))


def test_an_opaque_fit_keeps_to_the_data_that_it_was_fitted_on(tmp_path):
    centre = np.zeros(2)
    model = fe.from_gradient(lambda z: standard_normal(z - centre), 2)
    fit = fe.fit(model, seed=0)
    for _ in range(2):
        centre += 5
        assert fit.elbo.value == pytest.approx(np.log(2 * np.pi), abs=0.01) and fit.verdict == ""
        fit.save(tmp_path / "fit")
        with pytest.raises(fe.ModelError):
            fe.load(tmp_path / "fit", model)
        centre -= 5
        fit = fe.load(tmp_path / "fit", model)
    centre += 5
    assert fit.elbo.value == pytest.approx(np.log(2 * np.pi), abs=0.01)


def test_saved_diagnostics_of_format_1_open():
    fit = fe.load(SAVED / "diagnostics-v1.fit", *KINDS["diagnostics"]())
    with np.load(SAVED / "diagnostics-v1.fit") as members:
        assert [fit.elbo.value, fit.elbo.stderr] == members["diagnostics/elbo"].tolist()
        assert (fit.khat, fit.ess) == (members["diagnostics/khat"], members["diagnostics/ess"])


def test_a_refused_fit_opens_on_request_and_says_that_it_is_of_another_model(fit, path):
    other = fe.Model(groups, Y + 1)
    with pytest.raises(fe.ModelError, match=r"site 'y' changed, by [\d.]+ nats.*strict=False"):
        fe.load(path, other)
    fe.load(path, other, strict=False).save(path.with_name("again"))
    for loaded in fe.load(path, other, strict=False), fe.load(path.with_name("again"), other):
        np.testing.assert_equal(loaded.q.parameters, fit.q.parameters)
        assert (loaded.converged, loaded.reason) == (False, "unrecognised")
        assert "site 'y'" in loaded.verdict and "init=fit" in str(loaded.summary())
    np.testing.assert_allclose(
        fe.fit(other, init=loaded, seed=0).q.mean, compute_groups_posterior(Y + 1)[0], atol=0.01
    )
    assert_same(fe.load(path, fit.model, strict=False), fit)


def test_a_guide_opens_on_request_for_other_rows():
    path, model = SAVED / "guide-v1.fit", fe.Model(decoder, np.ones((3, 2)))
    loaded = fe.load(path, model, encoder, strict=False)
    np.testing.assert_equal(loaded.params, fe.load(path, *KINDS["guide"]()).params)
    assert loaded.sample(1, seed=0)["code"].shape == (1, 3, 2) and not loaded.converged
    with pytest.raises(fe.ModelError, match=r"no site 'noise'.*numpy\.load"):
        fe.load(path, model, lambda x: None, strict=False)


def test_q_is_never_put_on_the_wrong_latents(tmp_path):
    make_fit(fe.Model(pair), fe.MeanField([3, 0], [1, 1])).save(tmp_path / "fit")
    assert fe.load(tmp_path / "fit", fe.Model(pair, names="ac"), strict=False).q.mean[0] == 3
    for names in "ba", "ca", "a", "abc":
        with pytest.raises(fe.ModelError, match=r"numpy\.load"):
            fe.load(tmp_path / "fit", fe.Model(pair, names=names), strict=False)


def test_a_bit_flip_is_refused_or_has_no_effect(fit, path):
    content, refused = path.read_bytes(), 0
    for offset in range(0, len(content), 11):
        path.write_bytes(
            content[:offset] + bytes([content[offset] ^ 1 << offset % 8]) + content[offset + 1 :]
        )
        try:
            assert_same(fe.load(path, fit.model), fit)
        except ValueError as error:
            assert "is damaged" in str(error)
            refused += 1
    assert refused > len(content) / 22


@pytest.mark.parametrize("corrupt", [lambda x: b"", lambda x: x[:-1], lambda x: x[:900], pickle.dumps])
def test_truncated_and_foreign_files_are_refused(fit, path, corrupt):
    path.write_bytes(corrupt(path.read_bytes()[:-22]))
    with pytest.raises(ValueError, match="damaged, or is not a saved fit"):
        fe.load(path, fit.model)


@pytest.mark.parametrize(
    "field", [{"q": "Other"}, {"reason": 3}, {"sites": 1}, {"version": "1"}, {"format": ""}]
)
def test_a_malformed_header_is_refused(fit, path, field):
    edit_header(path, **field)
    with pytest.raises(ValueError, match="damaged"):
        fe.load(path, fit.model)


def test_a_pickled_array_is_refused(fit, path):
    np.save(pickled := io.BytesIO(), fit.q.loc.astype(object))
    replace_member(path, "q/loc.npy", lambda _: pickled.getvalue())
    with pytest.raises(ValueError, match="allow_pickle"):
        fe.load(path, fit.model)


def test_a_newer_version_is_refused(fit, path):
    edit_header(path, version=99)
    with pytest.raises(ValueError, match="newer fastelbo, in format version 99"):
        fe.load(path, fit.model)


def test_missing_paths_and_swapped_arguments_are_named(fit, path):
    with pytest.raises(FileNotFoundError):
        fe.load(path.with_name("absent"), fit.model)
    with pytest.raises(FileNotFoundError, match="no directory"):
        fit.save(path.parent / "absent" / "fit")
    with pytest.raises(TypeError, match="model must be"):
        fe.load(fit.model, path)


def test_only_a_writable_file_is_replaced(fit, path, monkeypatch):
    for directory in path.parent, f"{path.parent}/new/":
        with pytest.raises(IsADirectoryError, match="names a directory"):
            fit.save(directory)
    if hasattr(os, "mkfifo"):
        os.mkfifo(path.with_name("pipe"))
        with pytest.raises(OSError, match="pipe or a device"):
            fit.save(path.with_name("pipe"))
    path.chmod(0o444)
    if os.access(path, os.W_OK):  # root may write to anything
        monkeypatch.setattr(os, "access", lambda *args: False)
    with pytest.raises(PermissionError, match=r"read-only.*groups\.fit"):
        fit.save(path)


def test_a_failed_save_keeps_the_old_file(fit, path, monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        fit.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_process_that_dies_while_saving_keeps_the_old_file(path):
    script = (
        "import os, sys, numpy as np, fastelbo as fe;"
        "fit = fe.fit(fe.from_gradient(lambda z: (-z @ z, -2 * z), 2));"
        "np.lib.format.write_array = lambda *args, **kwargs: os._exit(9); fit.save(sys.argv[1])"
    )
    before = path.read_bytes()
    assert subprocess.run([sys.executable, "-c", script, path], timeout=120).returncode == 9
    assert path.read_bytes() == before
