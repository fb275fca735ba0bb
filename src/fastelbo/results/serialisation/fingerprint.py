"""Checks that a saved fit belongs to a model.

An exact hash would change with the CPU's rounding and with the release. So the check is on behaviour: the
same latents, with nearly the same values and log density at a few points. `checksums` covers the data.
"""

import math
from typing import NamedTuple

import numpy as np

from fastelbo.results.serialisation import rounding
from fastelbo.results.serialisation.probes import (
    DENSITY,
    SIZE,
    SUM,
    VALUE,
    Prober,
    SiteSpec,
)

# Relative to the sum of the terms' absolute values. The first allows for float32 in the data or function,
# and for a later release's formulas. It is capped in nats, so that one changed row is still detected.
_RELATIVE_TOLERANCE, _MAX_TOLERANCE_NATS, _UNCAPPED_RELATIVE_TOLERANCE = 1e-6, 0.01, 1e-9
# Constant terms cancel in the differences between probes, so those have a lower cap, and relative
# tolerances on the difference itself and on the sum of absolute values.
_MAX_DIFFERENCE_NATS, _DIFFERENCE_TOLERANCE, _SUMMATION_TOLERANCE = 5e-5, 1e-8, 1e-12
_ROUNDING_ERROR_FACTOR = 32
# Tolerance for rounding error that cannot be measured. It equals the standard error of a fit's ELBO.
_UNMEASURED_ROUNDING_NATS = 0.05
_VALUE_ROUNDING = 1e-14  # relative to the constants in a value's graph, such as wide bounds


class Fingerprint(NamedTuple):
    """The sites, their `responses` at the probes, and the rounding error of each row's density."""

    site_specs: list[SiteSpec]
    responses: np.ndarray
    rounding: np.ndarray

    @property
    def is_split(self) -> bool:
        """Whether each site's density is in its own row."""
        return len(self.responses) == len(self.site_specs)


def compute_fingerprint(prober: Prober, z: np.ndarray) -> Fingerprint:
    """Evaluate the model at the points `z`, and estimate its rounding error."""
    responses, line_responses = np.split(
        prober.compute_responses(np.concatenate([z, rounding.make_line_points(z)])), [len(z)], axis=-1
    )
    min_rounding = (prober.estimate_magnitudes(z)[:, DENSITY] >= rounding.LARGE_MAGNITUDE) * (
        _UNMEASURED_ROUNDING_NATS / _ROUNDING_ERROR_FACTOR
    )
    return Fingerprint(
        prober.site_specs,
        responses,
        np.maximum(rounding.estimate_rounding_error(line_responses[:, DENSITY, SUM]), min_rounding),
    )


def describe_difference(
    saved: Fingerprint, prober: Prober, z: np.ndarray, up_to_constant: bool = False
) -> str:
    """Describe how the model differs from the one that was probed at `z`; empty if they agree."""
    latents = _get_latent_specs(saved), _get_latent_specs(prober)
    if cause := _describe_site_change(*latents):
        return cause
    if cause := describe_layout_mismatch(saved, prober, z):
        return cause
    responses = prober.compute_responses(z)
    for site in latents[0]:
        row = prober.site_specs.index(site)
        old, new = saved.responses[saved.site_specs.index(site), VALUE], responses[row, VALUE]
        if not _is_close(old[SUM], new[SUM], _RELATIVE_TOLERANCE * old[SIZE]):
            magnitude = math.prod(site.shape) * prober.estimate_magnitudes(z)[row, VALUE]
            if not _is_close(
                old[SUM], new[SUM], _RELATIVE_TOLERANCE * old[SIZE] + _VALUE_ROUNDING * magnitude
            ):
                return f"the support of site {site.name!r} changed"
    # The current model's rounding error may be the larger. It is measured only if the first check fails.
    unmeasured = Fingerprint(prober.site_specs, responses, np.zeros(len(responses)))
    cause = _describe_density_change(saved, unmeasured, up_to_constant)
    return cause and _describe_density_change(saved, compute_fingerprint(prober, z), up_to_constant)


def describe_layout_mismatch(saved: Fingerprint, prober: Prober, z: np.ndarray) -> str:
    """Describe why `z` does not match the model's coordinates, if so. Renamed latents are allowed."""
    if z.shape[1] != prober.dim:
        return f"it had {z.shape[1]} unconstrained dimensions, but now has {prober.dim}"
    old, new = ({x.name: (k, x) for k, x in enumerate(_get_latent_specs(each))} for each in (saved, prober))
    for name in filter(new.__contains__, old):
        if old[name] != new[name]:
            return _describe_site_change([old[name][1]], [new[name][1]]) or "its sites come in another order"
    return ""


def _get_latent_specs(prober: Fingerprint | Prober) -> list[SiteSpec]:
    return [site for site in prober.site_specs if site.kind == "latent"]


def _describe_density_change(saved: Fingerprint, current: Fingerprint, up_to_constant: bool) -> str:
    """Compare by site if both densities are split, so that one large term does not mask another."""
    old, new = saved.responses[:, DENSITY], current.responses[:, DENSITY]
    are_split = saved.is_split and current.is_split
    if are_split and saved.site_specs == current.site_specs:
        errors = np.maximum(saved.rounding, current.rounding)
        for site, before, after, error in zip(saved.site_specs, old, new, errors, strict=True):
            if gap := _describe_density_gap(before, after, error, up_to_constant):
                return f"the data or distribution of site {site.name!r} changed, by {gap}"
        return ""
    error = max(math.hypot(*saved.rounding), math.hypot(*current.rounding))
    gap = _describe_density_gap(old.sum(axis=0), new.sum(axis=0), error, up_to_constant)
    cause = _describe_site_change(saved.site_specs, current.site_specs) if are_split else ""
    return gap and (cause or f"the log density has changed, by {gap}")


def _describe_density_gap(old: np.ndarray, new: np.ndarray, error: float, up_to_constant: bool) -> str:
    """Format the largest difference between two log densities; empty if it is within tolerance."""
    size = np.maximum(old[SIZE], new[SIZE])
    relative, rounding_error = _RELATIVE_TOLERANCE * (1 + size), _ROUNDING_ERROR_FACTOR * error
    with np.errstate(over="ignore", invalid="ignore"):
        old_steps, new_steps = np.diff(old[SUM]), np.diff(new[SUM])
        each = np.minimum(relative, _MAX_DIFFERENCE_NATS) + _SUMMATION_TOLERANCE * size + rounding_error
        checks = [(old_steps, new_steps, each[1:] + each[:-1] + _DIFFERENCE_TOLERANCE * np.abs(old_steps))]
        if not up_to_constant:  # which constants are dropped is the other library's choice, and may change
            tolerance = np.minimum(relative, _MAX_TOLERANCE_NATS) + _UNCAPPED_RELATIVE_TOLERANCE * size
            checks.insert(0, (old[SUM], new[SUM], tolerance + rounding_error))
        for old_values, new_values, tolerance in checks:
            if not _is_close(old_values, new_values, tolerance):
                return f"{np.abs(new_values - old_values).max():.2g} nats"
    return ""


def _is_close(old: np.ndarray, new: np.ndarray, tolerance: np.ndarray) -> bool:
    return np.allclose(old, new, rtol=0, atol=np.nan_to_num(tolerance, posinf=0), equal_nan=True)


def _describe_site_change(saved: list[SiteSpec], current: list[SiteSpec]) -> str:
    """Describe the first site that was added, removed, or changed in kind or shape."""
    old, new = ({site.name: site for site in sites} for sites in (saved, current))
    for name in old | new:
        if name not in new:
            return f"it now has no site {name!r}"
        if name not in old:
            return f"it had no site {name!r}"
        if old[name] != new[name]:
            old_spec, new_spec = (f"{site.kind} with shape {site.shape}" for site in (old[name], new[name]))
            return f"site {name!r} was {old_spec}, but is now {new_spec}"
    return ""
