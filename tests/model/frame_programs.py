"""Random programs over pandas, polars and xarray objects, as source text.

A program is a sequence of assignments. Each fills a template with earlier variables, and is kept only if the
real library can run it. `a` is a scalar latent, `v` has an element for each row, and `w` has two elements.
"""

import datetime
import re

import numpy as np
import pandas as pd
import polars as pl
import xarray as xr
from scipy import special

ROW_COUNT = 6
NAMESPACE = {"np": np, "pd": pd, "pl": pl, "xr": xr, "special": special, "datetime": datetime}

# Templates are separated by semicolons and line breaks. S is a Series, F a frame, C a scalar, A a plain array
# and L a latent; OP is an arithmetic operator, CMP a comparison and RED a reduction.
COMMON = """
    S OP S; S OP C; C OP S; S OP L; L OP S; S OP L; L OP S; S OP A; A OP S; S CMP S; S CMP C; S CMP L; -S
    a CMP S; abs(S); S ** 2; abs(S) ** a; 2.0 ** S; S // a; S % a; S // S; S % 2; (S > 0) & (S < a)
    ~(S > a); (S > a) | (S > 0); (S > a) + (S < a); S.RED(); S.RED(); S.std(ddof=0); S.median(); S[1:]
    S[::-1]; S[[2, 0, 1]]; S[0]; S.head(3); S.tail(4); S.shift(1); S.shift(-2, fill_value=0); S.clip(-1, 1)
    S.clip(a, 1.0); S.round(1); S.to_numpy(); S @ v; v @ S; S @ S; S.dot(S); np.exp(S / 9); np.log(S)
    np.sqrt(S); np.tanh(S); np.maximum(S, L); np.minimum(0.5, S); np.fmax(S, S); np.add(S, S); np.sign(S)
    np.multiply(L, S); np.logaddexp(S, a); special.expit(S); np.where(S > 0, S, a); np.where(v > 0, S, S)
    np.cumsum(S); np.diff(S); np.diff(S).std(); np.sort(S); np.tile(S, 2).std(); np.clip(S, a, None)
    np.concatenate([S, S]); np.stack([S, S]).sum(0); np.dot(S, v); np.nansum(S); np.asarray(S); np.flip(S)
    np.round(S, 1); np.polyval(w, S); np.polynomial.polynomial.polyval(S, w); special.logsumexp(S)
    sum(S); A.std(); A OP L; w[df["code"]]; F @ w; F * a; a * F; F + S; F.to_numpy(); F["x"]; F.sum()
    np.dot(F, w); v @ F; np.outer(v, v) @ S; df[["x", "y"]]; df[["y", "n"]]; F.head(4); F.shape[0] * a
"""
PANDAS = """
    df.x; df.y; df.n; df.m; df.flag; df.date == "2020-12-25"; (df.date - df.date.min()).dt.days
    df.date.dt.dayofweek; df.date > pd.Timestamp("2020-12-26"); df.date.isna(); df.grade.cat.codes
    df.grade[df.y > 0].astype("category").cat.codes; df.grade > "low"; df.name == "b"; df.name.str.len()
    df.name.astype("category").cat.codes; pd.get_dummies(df.name).iloc[:, :2]; pd.cut(df.y, 3).cat.codes
    df.grade.value_counts(); df.groupby("grade").x.mean(); df.groupby("name").y.transform("std")
    df.groupby(["code", "name"]).y.sum(); df[df.n != 2].y; df.dropna().y; df.sort_values("y").x
    df.set_index("date").y; df.assign(y=S).y; (df.y.astype("float32") > 0.1) * 1.0; df.eval("x + y")
    df.y.array; df.n.array; df.y.values; S.sort_values(); S.sort_index(); S.rank(); S.dropna(); S.fillna(0)
    S.isna(); S.diff(); S.rolling(2).mean(); S.where(df.y > 0); S.where(df.y > 0, a); S.fillna(a)
    S.map(lambda value: a * value); S.count(); S.cumsum(); S.cumprod(); S.prod(); S.sum(skipna=False)
    S.argmax(); S.astype(float); S.iloc[1]; S.iloc[[3, 1, 1]]; S.loc[df.index[1]]; S.loc[df.index[::-1]]
    S[df.y > 0]; S.reindex(df.index[:3]); S.reset_index(drop=True); S.set_axis(df.index); S.values
    S.mul(L); S.add(S); S.sub(S, fill_value=0); S.gt(a); S.rsub(a); S.clip(lower=S); S.clip(upper=a)
    S.radd(S, fill_value=0); S.between(a, 2); S.replace(1, a); S.shift(1, fill_value=a); np.clip(v, S, None)
    S.mask(S > a, S); S.fillna(S); S.where(S > 0, v); F.where(F > 0, a); S.reindex(df.index, fill_value=a)
    S.to_frame(); S.repeat(2); (S > a).any(); np.RED(S); np.RED(F); np.median(S); np.ptp(S)
    S + df.y.iloc[::-1]
    F OP F; F OP w; w OP F; F OP S; S OP F; F - F.mean(); F.RED(); F.RED(axis=1); F.cumsum(); F.T
    F.iloc[:, 0]
    F.iloc[1]; F.x; F[["y", "x"]]; F @ F.mean(); F.T @ S; S @ F; F.dot(w); F @ np.outer(w, w); np.exp(F / 9)
    F.sub(S, axis=0); F.mul(w); F.values; F.shift(1); update(S, L); update(S, S); update(A, S); update(F, w)
    assign(S, df.y > 0, a); assign(S, slice(1, 3), 0.0); assign(S, S > a, 0.0); assign(F, "z", L).sum(axis=1)
"""
POLARS = """
    df["x"]; df["y"]; df["n"]; df["m"]; df["flag"]; df["date"] == datetime.date(2020, 12, 25)
    (df["date"] - df["date"].min()).dt.total_days(); df["date"].dt.weekday(); df["grade"].to_physical()
    df["grade"] == "low"; df["name"].rank("dense") - 1; df["name"].str.len_chars(); df["name"].is_null()
    df.select("name").to_dummies()[:, :2]; df.filter(pl.col("n") != 2)["y"]; df.drop_nulls()["y"]
    df.with_columns(S)["y"]; df.with_columns(z=S)["z"]; df.select(pl.col("y").std().over("grade"))["y"]
    df.group_by("name", maintain_order=True).agg(pl.col("x").mean())["x"]; df.sort("y")["x"]
    df.select(pl.col("y") * a)["y"]; (df["y"].cast(pl.Float32) > 0.1) * 1.0; S.sort(descending=True)
    S.rank(); S.drop_nulls(); S.fill_null(0); S.fill_null(a); S.fill_nan(None); S.is_null(); S.null_count()
    S.diff(); S.cum_sum(); S.rolling_mean(2); S.count(); S.quantile(0.3); S.cast(pl.Float64); S.reverse()
    S.gather([3, 1, 1]); S.filter(df["y"] > 0); S.filter(df["flag"]); S.slice(1, 3); S.alias("y"); S.exp()
    S.log(); S.sqrt(); S.abs(); S.pow(2); S.gt(a); S.eq(S); S.to_frame(); S.var(0); S[:1] * v; F.mean()
    F[:, 0]; F[1:]; F OP F; w OP F; update(S, L); update(S, S); assign(S, 1, 0.0)
"""
XARRAY = """
    df.x; df.y; df.grid; df.grid.T; S OP S; S OP S; S OP C; S OP L; L OP S; S OP L; L OP S; S CMP L; -S
    abs(S); S.RED(); S.RED("row"); S.RED("column"); S.cumsum("row"); S.isel(row=[2, 0, 1])
    S.sel(row=slice(1, 4))
    S.isel(row=0); S.shift(row=1); S.diff("row"); S.sortby("row"); S.fillna(0); S.fillna(a); S.T; S.values
    S.where(df.y > 0); S.where(df.y > 0, a); xr.where(df.y > a, S, a); S.clip(a, 1.0); S.dot(S); S.isnull()
    S.dropna("row"); np.exp(S / 9); np.maximum(S, a); np.multiply(a, S); np.RED(S); np.where(S > 0, S, a)
    np.diff(S); np.dot(S, v); special.expit(S); xr.DataArray(w, dims="column") * S; A.std(); update(S, L)
"""
CHOICES = {
    "OP": ["+", "-", "*", "/"],
    "CMP": ["<", "<=", ">", ">=", "==", "!="],
    "RED": ["sum", "mean", "std", "var", "min", "max"],
    "L": ["a", "v"],
}
HELPERS = """
def update(x, value):
    x = copy(x)
    alias = x
    alias += value
    return x
def assign(x, key, value):
    x = copy(x)
    x[key] = value
    return x
def copy(x):
    return x.clone() if hasattr(x, "clone") else x.copy()
"""
exec(HELPERS, NAMESPACE)


def _make_columns(rng):
    def insert_nulls(values):
        return [None if rng.random() < null_fraction else value for value in values]

    null_fraction = rng.choice([0.0, 0.25])
    days = rng.integers(24, 30, ROW_COUNT).tolist()
    return {
        "x": insert_nulls(rng.normal(size=ROW_COUNT).tolist()),
        "y": rng.normal(size=ROW_COUNT).tolist(),
        "n": insert_nulls(rng.integers(-1, 4, ROW_COUNT).tolist()),
        "m": np.where(rng.random(ROW_COUNT) < 0.2, np.nan, rng.normal(size=ROW_COUNT)).tolist(),
        "code": rng.integers(2, size=ROW_COUNT).tolist(),
        "flag": insert_nulls((rng.random(ROW_COUNT) < 0.5).tolist()),
        "grade": insert_nulls(rng.choice(["low", "mid", "high"], ROW_COUNT).tolist()),
        "name": insert_nulls(rng.choice(["a", "b", "cc"], ROW_COUNT).tolist()),
        "date": insert_nulls([datetime.date(2020, 12, day) for day in days]),
    }


def make_pandas_frame(rng):
    columns, order = _make_columns(rng), rng.permutation(ROW_COUNT)
    indexes = [
        lambda: pd.RangeIndex(ROW_COUNT),
        lambda: order,
        lambda: 10 * order + 1,
        lambda: order // 2,
        lambda: [f"row{k}" for k in order],
        lambda: pd.date_range("2021-01-01", periods=ROW_COUNT)[order],
        lambda: pd.MultiIndex.from_arrays([order // 3, order % 3]),
    ]
    columns |= {
        "x": np.array(columns["x"], float),
        "n": pd.array(columns["n"], "Int64"),
        "flag": pd.array(columns["flag"], "boolean"),
        "grade": pd.Categorical(columns["grade"], ["low", "mid", "high"], ordered=True),
        "date": pd.to_datetime(columns["date"]),
    }
    return pd.DataFrame(columns, indexes[rng.integers(len(indexes))]())


def make_polars_frame(rng):
    dtypes = {"x": pl.Float64, "n": pl.Int64, "flag": pl.Boolean, "name": pl.String, "date": pl.Date}
    return pl.DataFrame(
        _make_columns(rng), schema_overrides=dtypes | {"grade": pl.Enum(["low", "mid", "high"])}
    )


def make_dataset(rng):
    columns = _make_columns(rng)
    variables = {name: ("row", np.array(columns[name], float)) for name in "xy"}
    grid = ("row", "column"), rng.normal(size=(ROW_COUNT, 2))
    return xr.Dataset(variables | {"grid": grid}, {"row": rng.permutation(ROW_COUNT)})


def _split_templates(text):
    return [template.strip() for template in re.split(r"[;\n]", text) if template.strip()]


LIBRARIES = {
    "pandas": (make_pandas_frame, _split_templates(COMMON + PANDAS)),
    "polars": (make_polars_frame, _split_templates(COMMON + POLARS)),
    "xarray": (make_dataset, _split_templates(XARRAY)),
}


def to_floats(value):
    """Convert a result to an array of floats, with NaN for nulls. Raise if it is not numeric."""
    if isinstance(value, pl.DataFrame) and any(len(column) != value.height for column in value):
        raise TypeError("polars has broadcast a frame's columns, and would convert them out of bounds")
    array = np.asarray(value)
    if array.dtype.kind not in "fiubO" or value is None or value is pd.NA:
        raise TypeError(f"the result has dtype {array.dtype}")
    if array.dtype in (np.float16, np.float32):
        raise TypeError("the library would round a latent to this precision, where a model widens the data")
    return np.where(pd.isna(array), np.nan, array).astype(float)


def _classify_value(value):
    if isinstance(value, pd.DataFrame | pl.DataFrame):
        return "F"
    return "A" if isinstance(value, np.ndarray) else "C" if np.isscalar(value) else "S"


def generate_program(library, seed):
    """Return a program's source, its frame, the values of its latents, and the real library's result."""
    rng = np.random.default_rng(seed)
    make_frame, templates = LIBRARIES[library]
    frame = make_frame(rng)
    latents = {"a": float(rng.normal()), "v": rng.normal(size=ROW_COUNT), "w": rng.normal(size=2)}
    variables = {**NAMESPACE, **latents, "df": NAMESPACE["copy"](frame)}
    choices = CHOICES | {"S": ['df["x"]', 'df["y"]'], "F": ['df[["x", "y"]]'], "C": ["1.5"], "A": ["v"]}

    def choose_operand(match):
        options = choices[match[0]]
        prefers_latest = match[0] in "SFCA" and rng.random() < 0.6
        return options[-1 if prefers_latest else rng.integers(len(options))]

    lines, line_count = [], rng.integers(2, 7)
    pending = ["a * S"] if rng.random() < 0.4 else []  # so that many programs continue from a traced Series
    while len(lines) < line_count:
        template = pending.pop() if pending else templates[rng.integers(len(templates))]
        expression = re.sub(r"\b(OP|CMP|RED|[SFCAL])\b", choose_operand, template)
        try:
            value = eval(expression, variables)
            expected = to_floats(value)
        except Exception, pl.exceptions.PanicException:
            continue
        name = f"t{len(lines)}"
        variables[name] = value
        choices[_classify_value(value)] = [*choices[_classify_value(value)], name]
        lines.append(f"    {name} = {expression}\n")
        result = expected
    return f"def program(df, a, v, w):\n{''.join(lines)}    return {name}\n", frame, latents, result
