"""Stan programs, against closed forms."""

import json

import numpy as np
import pytest
from imported_checks import Y, check_conjugate
from numpy.testing import assert_allclose

import fastelbo as fe

pytest.importorskip("stanli")
pytest.importorskip("bridgestan")

CONJUGATE = """
data { int N; vector[N] y; }
parameters { real<lower=0> rate; }
transformed parameters { real twice = 2 * rate; }
model { rate ~ lognormal(0, 1); y ~ normal(log(rate), 1); }
generated quantities { real next = normal_rng(log(rate), 1); }
"""


def test_program_works_end_to_end_but_has_no_evidence(tmp_path):
    model = fe.from_stan(CONJUGATE, {"N": np.int64(3), "y": Y})
    fit, _ = check_conjugate(model, tmp_path)
    assert list(fit.sample(2)) == ["rate", "twice"]
    assert "up to a constant" in str(fit) and "up to a constant" in str(model)
    with pytest.raises(ValueError, match="constant"):
        fe.evidence(model, fit)


def test_files_are_read_once(tmp_path):
    (code := tmp_path / "rates.stan").write_text(CONJUGATE)
    (data := tmp_path / "rates.json").write_text(json.dumps({"N": 3, "y": Y.tolist()}))
    models = fe.from_stan(code, data), fe.from_stan(str(code), str(data))
    code.unlink(), data.unlink()
    for model in models:
        assert_allclose(model.log_density_and_grad([1.0])[1], [Y.sum() - 4])


def test_containers_keep_their_shapes_and_order():
    model = fe.from_stan("""
        parameters { matrix[2, 3] m; array[2] simplex[3] p; }
        transformed parameters { real corner = m[1, 3]; vector[3] second = p[2]; }
        model { to_vector(m) ~ std_normal(); }""")
    assert model.site_shapes == {"m": (6,), "p": (4,)}
    z = np.random.default_rng(0).normal(size=(5, 10))
    values = model.constrain(z)
    assert_allclose(values["corner"], values["m"][:, 0, 2])
    assert_allclose(values["second"], values["p"][:, 1])
    assert_allclose(model.unconstrain(values), z)
    assert_allclose(model.constrain(model.unconstrain({"m": np.eye(2, 3)}, z[0]))["p"], values["p"][0])
    with pytest.raises(fe.ModelError, match="Stan rejects the values"):
        model.unconstrain({"p": np.ones((2, 3))}, z[0])


def test_rejected_point_has_zero_density_and_reports_the_reason():
    model = fe.from_stan('parameters { real x; } model { if (x < 1e6) reject("too small"); }')
    assert model.log_density([0.0]) == -np.inf
    with pytest.raises(fe.ModelError, match="too small"):
        fe.fit(model, seed=0, progress=False)


@pytest.mark.parametrize(
    ("code", "data", "error", "message"),
    [
        ("parameters { real x }", None, fe.ModelError, "Syntax error"),
        (CONJUGATE, {"N": 3}, fe.ModelError, "y"),
        (CONJUGATE, {"N": 4, "y": Y}, fe.ModelError, "y"),
        (CONJUGATE, {"N": 3, "y": np.ma.masked_less(Y, 1)}, fe.ModelError, "none missing"),
        (CONJUGATE, [3, Y], TypeError, "dict"),
        ("absent.stan", None, FileNotFoundError, "absent.stan"),
    ],
)
def test_invalid_input_raises_with_the_cause(code, data, error, message):
    with pytest.raises(error, match=message):
        fe.from_stan(code, data)


BOUNDED = """data { int N; array[N] int on; real top; } parameters { real mu; }
model { mu ~ normal(fmin(sum(on), top), 1); }"""


@pytest.mark.parametrize("top", [np.inf, np.float32("nan"), "Inf", 3e10])
def test_data_may_be_infinite_boolean_or_whole_floats(top):
    model = fe.from_stan(BOUNDED, {"N": 3.0, "on": [True, np.True_, 0.0], "top": top})
    assert model.log_density_and_grad([0.0])[1] == [2]


def test_windows_encodings_are_read_and_invalid_json_is_reported(tmp_path):
    (program := tmp_path / "a.stan").write_text(BOUNDED, "utf-8-sig", newline="\r\n")
    (data := tmp_path / "a.json").write_text('{"N": 1, "on": [1], "top": Infinity}', "utf-16")
    assert fe.from_stan(program, data).log_density_and_grad([0.0])[1] == [1]
    data.write_text("N <- 1")
    with pytest.raises(fe.ModelError, match=r"a\.json is not JSON"):
        fe.from_stan(program, data)
    with pytest.raises(fe.ModelError, match="no parameters"):
        fe.from_stan("model {}")


OSCILLATION = """
data { int N; vector[N] t; vector[N] y; }
parameters { real<lower=0> frequency; real<lower=0> sigma; }
transformed parameters { vector[N] curve = sin(frequency * t); }
model {
  frequency ~ lognormal(log(30), 0.3);  // y ~ normal(0, 1);
  target += exponential_lpdf(sigma | 1);
  for (i in 1:N) y[i] ~ normal(curve[i], sigma);
}
"""


def test_starts_come_from_the_statements_on_parameters():
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 5, 40)
    model = fe.from_stan(OSCILLATION, {"N": 40, "t": t, "y": rng.normal(np.sin(41 * t), 0.3)})
    assert model.constrain(fe.fit(model, seed=0, correct=False).q.mean)["frequency"] == pytest.approx(
        41, abs=0.2
    )
