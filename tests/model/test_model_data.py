"""Every form of data gives the same model, and none can change it afterwards."""

import copy
import dataclasses
import functools
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse, stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference

X = np.array([[1, 100], [0, 120], [1, 90], [1, 127]])
GROUP, Y = np.array([0, 2, 1, 2]), np.array([100, 120, 3, 50])
COLUMNS = {"flag": X[:, 0], "size": X[:, 1], "group": GROUP, "y": Y}
Z = np.array([0.5, -0.01, 0.1, 0.2, 0.3])
EXPECTED = stats.norm.logpdf(Z).sum() + stats.norm.logpdf(Y, X @ Z[:2] + Z[2:][GROUP], 9).sum()


def sample_latents():
    return fe.sample("beta", dist.Normal(np.zeros(2), 1)), fe.sample("alpha", dist.Normal(np.zeros(3), 1))


def regression(X, group, y):
    beta, alpha = sample_latents()
    fe.sample("y", dist.Normal(X @ beta + alpha[group], 9), obs=y)


def check_density(model):
    assert reference.log_density(model, Z) == pytest.approx(EXPECTED, rel=1e-13)


def make_shuffled_pandas(x):
    return (pd.DataFrame if x.ndim == 2 else pd.Series)(
        x, index=np.random.default_rng(x.sum()).permutation(4)
    )


FORMS = {
    "list": np.ndarray.tolist,
    "int8": lambda x: x.astype(np.int8),
    "uint8": lambda x: x.astype(np.uint8),
    "uint64": lambda x: x.astype(np.uint64),
    "big-endian": lambda x: x.astype(">i4"),
    "object": lambda x: x.astype(object),
    "strided": lambda x: np.asfortranarray(np.repeat(x[::-1], 2, axis=0))[::-2],
    "unmasked": np.ma.array,
    "pandas": make_shuffled_pandas,
    "nullable": lambda x: make_shuffled_pandas(x).astype("Int8"),
    "categorical": lambda x: make_shuffled_pandas(x).astype("category"),
    "polars": lambda x: pl.DataFrame(x, orient="row") if x.ndim == 2 else pl.Series(x).cast(pl.Int8),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_by_argument_and_by_closure(form):
    data = [FORMS[form](x) for x in (X, GROUP, Y)]
    model = fe.Model(regression, *data)
    check_density(model)
    check_density(pickle.loads(pickle.dumps(model)))
    if form != "list":
        check_density(fe.Model(lambda: regression(*data)))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.longdouble])
def test_floats_are_computed_in_double_precision(dtype):
    check_density(fe.Model(lambda X: regression(X / 3 * 3, GROUP, Y), X.astype(dtype)))


def test_sparse_matrices_and_memory_maps(tmp_path):
    np.save(tmp_path / "y.npy", Y)
    check_density(
        fe.Model(regression, sparse.csr_array(X), GROUP, np.load(tmp_path / "y.npy", mmap_mode="r"))
    )


@dataclasses.dataclass(frozen=True)
class Study:
    X: np.ndarray
    rest: dict

    def model(self):
        regression(self.X, **self.rest)

    __call__ = model


def test_containers_and_callables():
    study = Study(X, {"group": GROUP, "y": Y.astype(np.int8)})
    check_density(fe.Model(Study.model, study))
    check_density(fe.Model(lambda data: regression(*data), (X.tolist(), GROUP, Y)))
    check_density(fe.Model(functools.partial(regression, pd.DataFrame(X), y=Y), group=GROUP))
    check_density(fe.Model(Study(X, {"group": GROUP, "y": Y})))
    check_density(fe.Model(Study(X, {"group": GROUP, "y": Y}).model))


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize(
    "mean",
    [
        lambda df, beta: df["flag"] * beta[0] + beta[1] * df["size"],
        lambda df, beta: (df["flag"] == 1) * beta[0] + df["size"].to_numpy() * beta[1],
        lambda df, beta: df[["flag", "size"]] @ beta,
        lambda df, beta: np.dot(df[["flag", "size"]].to_numpy(), beta),
        lambda df, beta: (2 * df[["flag", "size"]])[["size", "flag"]] @ beta[::-1] / 2,
        lambda df, beta: sum(df[name] * b for name, b in zip(df.columns, beta, strict=False)),
    ],
)
def test_frames(library, mean):
    frame = library.DataFrame(COLUMNS)

    def model(df):
        beta, alpha = sample_latents()
        fe.sample("y", dist.Normal(mean(df, beta) + alpha[df["group"]], 9), obs=df["y"])

    check_density(fe.Model(model, frame))
    check_density(fe.Model(lambda: model(frame)))


@pytest.mark.parametrize(
    "y",
    [
        pd.Series([1, None, 0, 1], dtype="Int64"),
        pd.Series([True, None, False, True], dtype="boolean"),
        pl.Series([True, None, False, True]),
        [1, None, 0, 1],
    ],
)
def test_missing_values_are_named(y):
    with pytest.raises(fe.ModelError, match=r"'y'.*row 1"):
        fe.Model(regression, X, GROUP, y)


def test_labels_and_masked_indices_are_refused():
    with pytest.raises(fe.ModelError, match="Encode labels"):
        fe.Model(regression, X, pd.Series(["a", "b", "a", "b"], dtype="category"), Y)
    with pytest.raises(fe.ModelError, match="masked"):
        fe.Model(regression, X, np.ma.array(GROUP, mask=[0, 1, 0, 0]), Y)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x,
        lambda x: 1 - x,
        np.asarray,
        lambda x: np.stack([x, x])[0],
        lambda x: np.where(x > 60, 1.0, 0.0),
        lambda x: np.stack([1 - x])[0],
        lambda x: (x > 60).astype(float),
    ],
)
def test_a_masked_covariate_is_never_read_as_a_number(use):
    def model(x):
        fe.sample("y", dist.Normal(use(x) * fe.sample("slope", dist.Normal(0, 1)), 1), obs=Y)

    with pytest.raises(fe.ModelError, match=r"'y'.*row 2"):
        fe.Model(model, np.ma.array(Y, mask=[0, 0, 1, 0]))


OUTCOME = Y.astype(float)


def reads_a_global(X, group):
    regression(X, group, OUTCOME)


def test_later_changes_to_data_have_no_effect():
    data = [X.astype(float), GROUP.copy()]
    model = fe.Model(reads_a_global, *data)
    try:
        for array in (*data, OUTCOME):
            array[...] = 10**6
        assert model.log_density(Z) == pytest.approx(EXPECTED, rel=1e-13)
        check_density(pickle.loads(pickle.dumps(model)))
    finally:
        OUTCOME[...] = Y


def test_the_function_cannot_alter_its_own_snapshot():
    def doubled(df, rest):
        df["y"] = df.y * 2
        regression(rest.pop("X"), df.group, df.y / 2)

    model = fe.Model(doubled, pd.DataFrame(COLUMNS), {"X": X})
    check_density(model)
    check_density(copy.copy(model))


CALLS = 0


def test_the_function_runs_once_and_keeps_its_side_effects():
    count, seen, before = 0, [], CALLS

    def model():
        global CALLS
        nonlocal count
        CALLS, count = CALLS + 1, count + 1
        seen.append(np.zeros(1))

    fe.Model(model).with_data()
    assert (CALLS - before, count, len(seen)) == (2, 2, 2)


def test_new_data_reuse_the_kernel_source():
    model = fe.Model(regression, X, GROUP, Y)
    assert model.with_data(X + 1, GROUP[::-1], Y - 7).source() == model.source()


def test_a_frozendict_is_copied_like_a_dict():
    data = frozendict(X=X.astype(float), rest=frozendict(group=GROUP.copy(), y=pd.Series(Y)))
    models = [fe.Model(lambda d: regression(d["X"], **d["rest"]), data)]
    models.append(fe.Model(lambda: regression(data["X"], **data["rest"])))
    data["X"][:], data["rest"]["group"][:] = 0, 0
    for model in models:
        check_density(copy.copy(model))


def test_an_array_in_a_frozendict_takes_a_discrete_site_as_index():
    def mixture(data):
        fe.sample("a", dist.Normal(data["means"][fe.sample("k", dist.Bernoulli(0.5))], 1))

    model = fe.Model(mixture, frozendict(means=np.array([0.0, 1.0])))
    assert reference.log_density(model, [0.2]) == pytest.approx(np.log(stats.norm.pdf(0.2, [0, 1]).mean()))


LAZY_IMPORTS = """
import sys
import fastelbo as fe
from fastelbo import reference
lazy import numpy as np
lazy import polars as pl
lazy from numpy import array
lazy from scipy import special

def compute(z):
    total = (pl.Series([1.0, None, 3.0]) * z[0]).sum()
    return np.array([z[0], 2 * z[1]]).sum() + array([z[0], 1])[0] + special.logsumexp(z) + total

assert "polars" not in sys.modules
print(reference.log_density(fe.from_log_density(compute, 2), [1.0, 1.0]))
"""


def test_lazy_imports_resolve_to_the_same_proxies():
    result = subprocess.run([sys.executable, "-c", LAZY_IMPORTS], capture_output=True, text=True, check=True)
    assert float(result.stdout) == pytest.approx(3 + 1 + 1 + np.log(2) + 4)


@dataclasses.dataclass(slots=True)
class SlottedStudy:
    x: np.ndarray
    df: pd.DataFrame

    def centre(self):
        self.x -= self.x.mean()
        self.df["y"] = self.df["y"] - 1
        self.df = self.df[::-1]
        fe.deterministic("total", self.x + self.df["y"].to_numpy())


class CountingStudy:
    centre = SlottedStudy.centre

    def __init__(self, x, df):
        self.x, self.df, self.call_count = x, df, 0

    def count_and_centre(self):
        self.call_count += 1
        self.centre()


@pytest.mark.parametrize("cls", [SlottedStudy, CountingStudy])
@pytest.mark.parametrize("route", ["method", "argument", "closure", "list"])
def test_the_data_of_a_users_object_are_never_changed(cls, route):
    x, df = np.array([1.0, 3.0]), pd.DataFrame({"y": [10.0, 20.0]})
    study = cls(x, df)
    arguments = {
        "method": [study.centre],
        "argument": [cls.centre, study],
        "closure": [lambda: study.centre()],
        "list": [lambda studies: studies[0].centre(), [study]],
    }
    model = fe.Model(*arguments[route])
    np.testing.assert_array_equal(copy.copy(model).constrain([])["total"], [18, 10])
    assert study.x is x and study.df is df
    assert (x.tolist(), df["y"].tolist()) == ([1, 3], [10, 20])


def test_other_assignments_to_a_users_object_are_kept():
    study = CountingStudy(np.ones(2), pd.DataFrame({"y": [1.0, 2.0]}))
    fe.Model(study.count_and_centre)
    assert study.call_count == 1


def update_global_in_place(argument):
    global OUTCOME
    OUTCOME -= 1
    fe.deterministic("argument", argument)


def test_a_global_that_is_also_an_argument_is_one_private_array():
    original = OUTCOME
    model = fe.Model(update_global_in_place, OUTCOME)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).constrain([])["argument"], Y - 1)
    assert OUTCOME is original and (OUTCOME == Y).all()


@pytest.mark.parametrize("route", ["argument", "closure"])
def test_a_large_array_is_copied_for_a_run_only_if_the_function_writes_to_it(route):
    x, call_count = np.ones(2**18), 0

    def record_sum(array, shift):
        nonlocal call_count
        call_count += 1
        if shift:
            array -= shift
        fe.deterministic("sum", array.sum())

    def build_model(shift):
        return (
            fe.Model(record_sum, x, shift) if route == "argument" else fe.Model(lambda: record_sum(x, shift))
        )

    tracemalloc.start()
    try:
        assert build_model(0).constrain([])["sum"] == x.size
        assert tracemalloc.get_traced_memory()[1] < 1.5 * x.nbytes
    finally:
        tracemalloc.stop()
    model = build_model(3)
    assert (call_count, x.sum()) == (2, x.size)
    assert copy.copy(model).constrain([])["sum"] == -2 * x.size


def test_overlapping_arrays_cannot_be_changed_in_place():
    def subtract_one(first, second):
        first -= 1
        fe.deterministic("second", second)

    matrix = np.ones((3, 2))
    np.testing.assert_array_equal(
        fe.Model(subtract_one, matrix[:, 0], matrix[:, 1]).constrain([])["second"], 1
    )
    with pytest.raises(ValueError, match="read-only"):
        fe.Model(subtract_one, matrix[:, 0], matrix)
    with pytest.raises(fe.TracingError, match="shares memory"):
        fe.Model(lambda first: (first.__isub__(1), OUTCOME), OUTCOME[:2])
