"""pandas, polars and xarray objects mean inside a model what they mean outside it."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from scipy import stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference

LATENT = 0.5


def evaluate_in_model(expression, *data):
    """Return `expression(*data)`, as a deterministic site of a model."""
    return fe.Model(lambda *args: fe.deterministic("x", expression(*args)), *data).constrain([])["x"]


def evaluate_with_latent(expression, data):
    """Return `expression(data, latent)` at a latent value of `LATENT`."""
    model = fe.Model(lambda df: fe.deterministic("x", expression(df, fe.sample("a", dist.Normal()))), data)
    return model.constrain([LATENT])["x"]


PANDAS = pd.DataFrame(
    {
        "date": pd.date_range("2020-12-24", periods=4),
        "grade": pd.Categorical(["low", "high", "mid", "low"], ["low", "mid", "high"]),
        "dose": pd.array([1, None, 2, 5], "Int64"),
        "y": [10.0, 20.0, 30.0, 40.0],
    }
)
POLARS = pl.DataFrame({"dose": [1, None, 2, 5], "y": [10.0, 20.0, 30.0, 40.0]})
INCOME = pl.Series([3000.0, 1000.0, None, 10000.0, 7000.0, None, None, 2500.0])


@pytest.mark.parametrize(
    ("data", "expression", "expected"),
    [
        (PANDAS, lambda df: df.date == "2020-12-25", [0, 1, 0, 0]),
        (PANDAS, lambda df: df.grade[df.y > 10].astype("category").cat.codes, [2, 1, 0]),
        (PANDAS, lambda df: df[df.dose != 2].y, [10, 40]),
        (POLARS, lambda df: df.with_columns(df["y"] - df["y"].mean())["y"], [-15, -5, 5, 15]),
        (POLARS, lambda df: df["y"].sort(descending=True), [40, 30, 20, 10]),
        (pd.Series([0.0, 1.0, 4.0]), lambda y: np.diff(y).std(), 1),
        (INCOME, lambda income: (income / 1000).median(), 3),
        (INCOME, lambda income: (income / 1000).is_null().sum(), 3),
        (pl.Series(list("cac")), lambda x: x.cast(pl.Enum(list("abc"))).to_physical(), [2, 0, 2]),
        (xr.DataArray([1.0, np.nan, 3.0], dims="row"), lambda x: x.mean("row"), 2),
    ],
)
def test_data_alone_are_computed_by_their_library(data, expression, expected):
    np.testing.assert_array_equal(evaluate_in_model(expression, data), expected)


def test_pandas_idioms_keep_their_meaning():
    frame = pd.DataFrame(
        {
            "flag": [1, 0, 1, 1],
            "size": [100, 120, 90, 127],
            "group": [0, 2, 1, 2],
            "y": [100, 120, 3, 50],
            "label": pd.Categorical(["a", "c", "b", "c"]),
        },
        index=[7, 5, 5, 1],
    )
    frame["dose"] = pd.Categorical(["low", "high", "mid", "low"], ["low", "mid", "high"], ordered=True)
    frame["day"], frame["partial"] = pd.date_range("2020-01-01", periods=4), [1, np.nan, 3, 2]
    idioms = [
        lambda df: (df.y - df.y.mean()) / df.y.std(),
        lambda df: (df.y * 2).var() + np.std(df.y) + df.y.values.std(),
        lambda df: df.label.cat.codes,
        lambda df: df.label == "c",
        lambda df: df.label.nunique() + len(df) + df.shape[1],
        lambda df: df.loc[df.flag == 1, "y"],
        lambda df: df[df.y > 60].y.iloc[0],
        lambda df: df.groupby("group")["y"].mean(),
        lambda df: ((df.iloc[:, :2] - df.iloc[:, :2].mean()) / df.iloc[:, :2].std()).values,
        lambda df: df.y.where(df.y > 60).isna(),
        lambda df: np.log(df.y).to_numpy()[:, None],
        lambda df: pd.get_dummies(df.dose),
        lambda df: pd.Categorical(df.dose).codes + pd.factorize(df.dose, sort=True)[0],
        lambda df: (df.dose > "low") + 2 * (df.dose == df.dose.max()),
        lambda df: df.y.astype("category").cat.codes + pd.cut(df.y, 2).cat.codes,
        lambda df: pd.concat([df.y, df.flag], axis=1) * isinstance(df, pd.DataFrame),
        lambda df: (df.day - df.day.iloc[0]) / pd.Timedelta(days=1) + (df.day > "2020-01-02"),
        lambda df: df.partial.cumsum().fillna(-1) + df.partial.argmax() + df.partial.prod(),
        lambda df: df.y.clip(lower=60) + np.isnan(df.partial.mean(skipna=False)),
        lambda df: (df[["y", "flag"]] - df[["flag", "y"]].mean())["y"],
    ]
    for idiom in idioms:
        model = fe.Model(lambda df, f: fe.deterministic("x", f(df)), frame, idiom)
        np.testing.assert_allclose(model.constrain([])["x"], np.asarray(idiom(frame), float))


SURVEY = pd.DataFrame(
    {"g": [3, 1, 2, 3], "h": [1, 0, 1, 2], "name": list("cabc"), "y": [1.0, 2, 4, 8]}, index=[2, 0, 3, 1]
).assign(day=pd.date_range("2020-01-30", periods=4))


@pytest.mark.parametrize(
    "idiom",
    [
        lambda df: df.groupby("name").y.mean()[df.name],
        lambda df: (2 * df.groupby("name").y.mean())[["c", "a"]],
        lambda df: df.groupby("h").y.mean()[df.h],
        lambda df: df.groupby("g").y.mean().loc[df.g],
        lambda df: (df.groupby("g")[["y"]].mean() * 2).y.loc[1],
        lambda df: df.groupby(df.y > 1).y.mean()[True],
        lambda df: df.groupby(["g", "h"]).y.mean()[3, 2],
        lambda df: df.set_index("day").y["2020-02":],
        lambda df: df.y[df.y > 1].loc[3] + df.y.iloc[0] + df.y.values[1],
        lambda df: df.y[1:],
        lambda df: df.groupby("g").y.mean()[1],
        lambda df: df.groupby(df.h + 1).y.mean()[df.h + 1],
        lambda df: df.groupby(["g", "h"]).y.mean()[1],
        lambda df: df.h.value_counts()[np.arange(3)],
        lambda df: df.y[0] + df.y[df.y > 1][0],
        lambda df: np.sort(df.y)[1] + np.diff(df.y)[0] + np.unique(df.y)[2] + np.median(df.y) + sum(df.y),
        lambda df: np.gradient(df.y) + np.quantile(df.y, 0.3) + np.roll(df.y, 1)[0],
    ],
)
def test_keys_mean_what_they_mean_in_pandas(idiom):
    np.testing.assert_allclose(evaluate_in_model(idiom, SURVEY), np.asarray(idiom(SURVEY), float))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda df, a: a[df.name.where(df.y != 4).astype("category").cat.codes], "-1 at row 2.*missing"),
        (lambda df, a: a[0] * df.day, "dates and durations"),
        (lambda df, a: a[0] * (df.day - df.day.min()), "dates and durations"),
        (lambda df, a: df[["y", "name"]] @ a[:2], "got 'c'. Encode labels"),
        (lambda df, a: fe.plate("group", df.g.unique()), r"one integer, not an array of shape \(3,\)"),
        (lambda df, a: fe.sample("y", dist.Normal(), obs=df.y, obs_mask=~df.h), "true or false, but is -2"),
    ],
)
def test_mistakes_with_frames_are_named(use, message):
    with pytest.raises(fe.ModelError, match=message):
        fe.Model(lambda df: use(df, fe.sample("a", dist.Normal(np.zeros(3), 1))), SURVEY)


def test_changes_to_a_frame_hold_for_one_run():
    def prepared(df):
        df.columns = ["x", "y", "w"]
        df.x = df.x / 10
        df.loc[df.y < 0, "y"] = -df.y
        df.loc[1:, "w"] = 2 * df.w[1:]
        df["w"] = df.w.astype("category")
        return (df.pop("w").cat.codes * df["x"]).to_numpy() + df.to_numpy()[:, 1]

    frame = pd.DataFrame([[10.0, -3, 1], [20, 2, 2], [30, 1, 4]])
    model = fe.Model(lambda df: fe.deterministic("seen", prepared(df)), frame)
    np.testing.assert_array_equal(model.constrain([])["seen"], [3, 4, 7])
    model._check_repeatable()


def test_a_column_is_stored_by_its_labels_as_in_pandas():
    def prepared(df):
        df["smooth"] = df.groupby("g").x.rolling(2, min_periods=1).mean().reset_index(level=0, drop=True)
        df["rank"] = df.x.sort_values().cumsum()
        df["remaining"], df["later"] = df.x[::-1].cumsum(), df.x[1:]
        df.loc[[13, 11], "g"] = df.g[df.g == 0] + np.array([5, 6])
        del df["x"]
        return df.to_numpy()

    frame = pd.DataFrame({"x": [3.0, 1, 2, 5], "g": [1, 0, 1, 0]}, index=[10, 11, 12, 13])
    model = fe.Model(lambda df: fe.deterministic("seen", prepared(df)), frame)
    np.testing.assert_array_equal(model.constrain([])["seen"], prepared(frame))


def add_in_place(target, value):
    target += value


def update_through_helper(df, a):
    total = df.y.copy()
    add_in_place(total, a * df.g[::-1])
    return total


def accumulate_in_array(df, a):
    total = np.zeros(len(df))
    total += a * df.y
    return total + df.g.sort_values()


@pytest.mark.parametrize(
    "expression",
    [
        lambda df, a: a * df.y + df.g.sort_values(),
        lambda df, a: df.g.sort_values() - df.y * a,
        lambda df, a: np.exp(a * df.y) + df.y.iloc[1:],
        lambda df, a: (a * df.y).std() + np.std(a * df.y) + (a * df.y)[0],
        lambda df, a: (a * df.y.where(df.g > 1)).mean(),
        lambda df, a: (df[["y", "g"]] * a) @ (a * df[["g", "y"]].mean()),
        lambda df, a: (a * df.set_index("day").y).shift(1, fill_value=a)["2020-01-31":],
        lambda df, a: (np.arange(4) @ (a * df[["y", "g"]])).std(),
        lambda df, a: df.y.where(df.g > 1).fillna(a).std() + df.y.mask(df.g > 2, a),
        update_through_helper,
        accumulate_in_array,
    ],
)
def test_a_series_keeps_its_index_and_statistics_after_an_operation_with_a_latent(expression):
    np.testing.assert_allclose(evaluate_with_latent(expression, SURVEY), expression(SURVEY, LATENT))


@pytest.mark.parametrize("data", [INCOME, pd.Series(INCOME.to_list()), xr.DataArray(INCOME.to_numpy())])
@pytest.mark.parametrize("multiply", [lambda x, a: x * a, lambda x, a: a * x, np.multiply])
def test_a_product_with_a_latent_skips_missing_values_in_either_order(data, multiply):
    model = fe.Model(lambda x: fe.factor("mean", multiply(x, fe.sample("a", dist.Normal())).mean()), data)
    value, gradient = reference.log_density_and_grad(model, [LATENT])
    np.testing.assert_allclose([value, *gradient], [stats.norm.logpdf(LATENT) + 4700 * LATENT, 4700 - LATENT])


@pytest.mark.parametrize("polyval", [np.polyval, lambda c, x: np.polynomial.polynomial.polyval(x, c)])
def test_a_polynomial_is_nan_at_infinite_data_as_in_numpy(polyval):
    actual = evaluate_with_latent(lambda x, a: polyval(a * np.ones(2), x), pd.Series([np.inf, 3.0]))
    np.testing.assert_array_equal(actual, [np.nan, 2])


def test_xarray_broadcasts_and_aligns_by_name():
    grid = xr.DataArray([[1.0, 2.0], [3.0, 4.0]], {"row": [5, 7]}, ("row", "column"))

    def combine(x, a):
        return a * x + x.T.isel(row=[1, 0]) * x.isel(column=0)

    np.testing.assert_allclose(evaluate_with_latent(combine, grid), combine(grid, LATENT))


def store_column(df, value):
    df["mu"] = value


def store_by_loc(df, value):
    df.loc[:, "mu"] = value
    return df.mu


@pytest.mark.parametrize(
    "make_value", [lambda df, a: a, lambda df, a: a * df["y"], lambda df, a: a * np.ones(4)]
)
@pytest.mark.parametrize(
    ("data", "store"),
    [
        (PANDAS, store_column),
        (PANDAS, store_by_loc),
        (PANDAS, lambda df, value: df.assign(mu=value)),
        (PANDAS, lambda df, value: pd.DataFrame({"mu": value, "y": df.y}).mu),
        (PANDAS, lambda df, value: df.y.map(lambda y: y * np.sum(value)).sum()),
        (POLARS, lambda df, value: df.with_columns(mu=value)),
        (POLARS, lambda df, value: pl.Series("mu", value)),
    ],
)
def test_a_latent_cannot_be_stored_in_a_column(data, store, make_value):
    with pytest.raises(fe.TracingError, match="cannot be stored in a Series or a DataFrame"):
        evaluate_with_latent(lambda df, a: store(df, make_value(df, a)), data)


@pytest.mark.parametrize(
    ("data", "expression"),
    [
        (SURVEY, lambda df, a: (a * df.y).rolling(2).mean()),
        (SURVEY, lambda df, a: np.maximum(a * df.y, df.y[::-1])),
        (SURVEY, lambda df, a: (a * df.y).loc[lambda y: y > 2]),
        (SURVEY, lambda df, a: (a * df.y + df.g).to_frame()),
        (SURVEY, lambda df, a: (df.y > a).clip(lower=df.g > 1)),
        (PANDAS, lambda df, a: df.dose > a),
        (POLARS, lambda df, a: df["dose"] > a),
        (POLARS, lambda df, a: np.where(df["dose"] > 1, a, 0)),
        (POLARS, lambda df, a: a * df["y"] + pd.Series(np.ones(4))),
    ],
)
def test_an_operation_that_cannot_follow_the_library_is_refused(data, expression):
    with pytest.raises(fe.TracingError, match=r"not supported on a (pandas|polars) object.*to_numpy"):
        evaluate_with_latent(expression, data)


def test_a_scan_step_indexes_by_position():
    def read_rows(df, column):
        def step(_, t):
            y = df.y
            return None, y.iloc[t] + y.values[t] + df[["y"]].iloc[t, 0] + df.reset_index().y[t] + column[t]

        return fe.scan(step, None, np.arange(4))[1]

    np.testing.assert_allclose(evaluate_in_model(read_rows, SURVEY, pl.Series(SURVEY.y.values)), 5 * SURVEY.y)
    with pytest.raises(fe.TracingError, match=r"\.iloc\[key\]"):
        evaluate_in_model(lambda df: fe.scan(lambda _, t: (None, df.y[t]), None, np.arange(4))[1], SURVEY)


def test_a_discrete_site_indexes_by_position_and_then_cannot_be_aligned():
    def mixture(means, offset):
        k = fe.sample("k", dist.Bernoulli(np.full(2, 0.5)))
        fe.sample("y", dist.Normal(means.iloc[k] + offset, 1), obs=np.zeros(2))

    means = pd.Series([1.0, 2.0])
    expected = 2 * np.log(stats.norm.pdf(means).mean())
    assert reference.log_density(fe.Model(mixture, means, 0.0), []) == pytest.approx(expected)
    with pytest.raises(fe.TracingError, match="index that depends on a latent"):
        fe.Model(mixture, means, means)


def change_pandas(df):
    df.loc[0, "y"] += 1
    df["dose"] = df.dose.fillna(3) * 2
    df.index = df.index[::-1]
    fe.deterministic("x", df.y + df.dose.sort_index())


def change_polars(df):
    df[0, "y"] += 1
    df.replace_column(0, df["dose"].fill_null(3) * 2)
    fe.deterministic("x", (df["y"] + df["dose"]).reverse())


def change_xarray(x):
    x += 1
    fe.deterministic("x", x)


@pytest.mark.parametrize(
    ("change", "data"),
    [(change_pandas, PANDAS), (change_polars, POLARS), (change_xarray, xr.DataArray([49.0, 33, 25, 12]))],
)
def test_changes_reach_neither_the_caller_nor_a_later_trace(change, data):
    original = repr(data)
    model = fe.Model(change, data)
    for each in model, pickle.loads(pickle.dumps(model)), copy.copy(fe.Model(lambda: change(data))):
        np.testing.assert_array_equal(each.constrain([])["x"], [50, 34, 26, 13])
    assert repr(data) == original


@pytest.mark.parametrize(
    "get_array",
    [lambda df: df.y.array, lambda df: df.dose.values, lambda df: df.y.values, lambda df: df.columns.values],
)
def test_a_columns_buffer_is_read_only(get_array):
    with pytest.raises(ValueError, match="read-only"):
        fe.Model(lambda df: get_array(df).__setitem__(0, get_array(df)[2]), PANDAS)


def test_all_uses_of_a_column_are_one_graph_node():
    model = fe.Model(lambda df: [fe.deterministic(name, df.y) for name in "ab"], PANDAS)
    assert model.sites["a"].value is model.sites["b"].value
