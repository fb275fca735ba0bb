"""Conversion of draws to the xarray `DataTree` that ArviZ reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import xarray

from fastelbo.errors import LimitError
from fastelbo.graph.node import get_constant_value
from fastelbo.model import Density, Model
from fastelbo.optional_imports import import_optional
from fastelbo.seeds import Seed

MAX_LOG_LIKELIHOOD_ELEMENTS = 1 << 28  # 2 GB of log likelihoods
_SAMPLE_DIMS = ("chain", "draw")


def check_request(model: Density, draws: int, log_likelihood: bool) -> None:
    """Raise, before sampling, if ArviZ is not installed or the log likelihood exceeds its limit."""
    import_optional("arviz")
    if log_likelihood and isinstance(model, Model):
        rows = sum(x.log_prob.size for x in model.sites.values() if x.kind == "observed" and x.log_prob)
        if draws * rows > MAX_LOG_LIKELIHOOD_ELEMENTS:
            raise LimitError(
                f"the log likelihood of {rows:,} observations at {draws:,} draws is over the limit of "
                f"{MAX_LOG_LIKELIHOOD_ELEMENTS:,} numbers. Ask for fewer draws, or pass log_likelihood=False"
            )


def convert_points(
    model: Density,
    points: np.ndarray,
    seed: Seed,
    threads: int | None,
    log_likelihood: bool,
    coords: Mapping[str, ArrayLike],
) -> Any:
    """Build the groups from (chains, draws, dim) unconstrained points."""
    z = points.reshape(-1, model.dim)
    log_p, _ = model._target(True, False)(z, gradient=False, threads=threads)
    draws = model._compute_site_values(z, seed)
    return build_data_tree(model, draws, {"lp": log_p}, log_likelihood, coords, chains=len(points))


def build_data_tree(
    model: Density,
    posterior: Mapping[str, np.ndarray],
    sample_stats: Mapping[str, np.ndarray],
    log_likelihood: bool,
    coords: Mapping[str, ArrayLike],
    chains: int = 1,
) -> Any:
    """Build the groups from draws by site name, concatenated by chain. Axes are named after their plates."""
    drawn, observed = {"posterior": posterior}, {}
    shapes = {name: value.shape[1:] for name, value in posterior.items()}
    if isinstance(model, Model):
        observed = {
            site.name: np.array(values)
            for site in model.sites.values()
            if site.kind == "observed" and (values := get_constant_value(site.value)) is not None
        }
        shapes = {name: site.shape for name, site in model.sites.items()}
        if log_likelihood:
            drawn["log_likelihood"] = model._compute_log_likelihood(posterior)
    plates, labelled = _name_plate_axes(model, shapes), {**model.coords, **coords}
    names = _make_variable_names([*posterior, *observed, *drawn.get("log_likelihood", ())])

    def build_dataset(values: Mapping[str, np.ndarray], leading: tuple[str, ...]) -> Any:
        variables = {}
        for site, value in values.items():
            name, named = names.get(site, site), plates.get(site, {})
            axes = [named.get(k, f"{name}_dim_{k}") for k in range(value.ndim - len(leading))]
            variables[name] = (*leading, *axes), value
        dataset = xarray.Dataset(variables, attrs={"inference_library": "fastelbo"})
        labels = {
            axis: np.asarray(labelled.get(str(axis), np.arange(n))) for axis, n in dataset.sizes.items()
        }
        return dataset.assign_coords(labels)

    def split_chains(value: np.ndarray) -> np.ndarray:
        return value.reshape(chains, len(value) // chains, *value.shape[1:])

    drawn["sample_stats"] = dict(sample_stats)
    groups = {
        group: build_dataset({site: split_chains(value) for site, value in values.items()}, _SAMPLE_DIMS)
        for group, values in drawn.items()
        if values
    }
    if observed:
        groups["observed_data"] = build_dataset(observed, ())
    known = {axis for group in groups.values() for axis in group.sizes}
    if unknown := [axis for axis in coords if axis not in known]:
        raise ValueError(f"coords names {unknown[0]!r}, but the dimensions are {sorted(known)}")
    return xarray.DataTree.from_dict(groups)


def _make_variable_names(sites: list[str]) -> dict[str, str]:
    """xarray reads "/" as a path, and keeps "chain" and "draw" for its axes."""
    names = {site: site for site in sites}
    for site in names:
        if "/" in site or site in _SAMPLE_DIMS:
            name = site.replace("/", ".")
            while name in names.values() or name in _SAMPLE_DIMS:
                name += "_"
            names[site] = name
    return names


def _name_plate_axes(model: Density, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, dict[int, str]]:
    """Name each site's plate axes. xarray requires one length per name, and no clash with a variable."""
    sizes: dict[str, int] = {}
    result: dict[str, dict[int, str]] = {}
    for site, dims in model.site_dims.items():
        result[site] = {}
        for axis, (plate, size) in enumerate(zip(dims, shapes.get(site, ()), strict=False)):
            if plate is None:
                continue
            name = plate.replace("/", ".")
            taken = {*_SAMPLE_DIMS, *result[site].values()}
            while name in shapes or name in taken or sizes.setdefault(name, size) != size:
                name += "_"
            result[site][axis] = name
    return result
