"""The header fields and arrays that identify a model, its data and its guide in a file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastelbo.approximations.guides import Guide
from fastelbo.errors import ModelError
from fastelbo.model import Density, Model
from fastelbo.results.serialisation import checksums, fingerprint, probes
from fastelbo.results.serialisation.checksums import ArrayChecksum, DataChecksums
from fastelbo.results.serialisation.fingerprint import Fingerprint

# For each role: the header fields of its sites and of its data, and the prefix of its arrays.
_KEYS = {"model": ("sites", "data", "probe"), "guide": ("guide_sites", "guide_data", "guide_probe")}


class Identity(NamedTuple):
    """The members of a file that identify a model and its guide."""

    header: dict[str, Any]
    arrays: dict[str, np.ndarray]


def compute_identity(model: Density, guide: Guide | None = None) -> Identity:
    """Identify a model, its data and its guide, independently of q and of the params' values."""
    probers = probes.make_param_independent_probers(model, guide)
    fingerprints = {}
    for role, prober in probers.items():
        try:
            # Rounding error is left to be measured at the comparison, and only if that fails without it.
            responses = prober.compute_responses(_make_small_probe_points(prober.dim))
        except _get_probe_errors(model):
            continue
        fingerprints[role] = Fingerprint(prober.site_specs, responses, np.zeros(len(responses)))
    return encode_identity(model, fingerprints, compute_data_checksums(probers))


def describe_identity_change(
    header: Mapping[str, Any], arrays: Mapping[str, np.ndarray], model: Density, guide: Guide | None = None
) -> str:
    """Describe how a model or guide differs from that of `compute_identity`; empty if they agree.

    It is also empty if `header` holds no identity, as in a checkpoint of an earlier release.
    """
    probers = probes.make_param_independent_probers(model, guide)
    up_to_constant = model.up_to_constant or bool(header.get("up_to_constant"))
    for role, prober in probers.items():
        if _KEYS[role][0] not in header:
            continue
        saved, z = read_fingerprint(header, arrays, role), _make_small_probe_points(prober.dim)
        try:
            cause = fingerprint.describe_difference(saved, prober, z, up_to_constant)
        except _get_probe_errors(model) as error:
            cause = f"its density now raises {error!r}"
        if cause:
            return f"in the {role}, {cause}"
    role, cause = find_data_change(read_checksums(header, arrays), model, probers)
    return cause and f"in the {role}, {cause}"


def _make_small_probe_points(dim: int) -> np.ndarray:
    """Small, against overflow. Positive, since a param with no constraint may be used as a scale."""
    return 0.1 * (1.5 + probes.make_fixed_probe_points(dim))


def _get_probe_errors(model: Density) -> type[Exception]:
    """An opaque function may raise anything at a point outside its domain."""
    return ModelError if isinstance(model, Model) else Exception


def compute_data_checksums(probers: Mapping[str, probes.Prober]) -> dict[str, DataChecksums]:
    """Return the checksums of each role that has a graph."""
    return {
        role: checksums.compute_checksums(prober.summed_sites)
        for role, prober in probers.items()
        if isinstance(prober, probes.SiteProber)
    }


def find_data_change(
    saved: Mapping[str, DataChecksums], model: Density, probers: Mapping[str, probes.Prober]
) -> tuple[str, str]:
    """Return the role whose data differ from the `saved` checksums, and a description; or empty strings."""
    for role, current in compute_data_checksums({x: probers[x] for x in saved if x in probers}).items():
        assert isinstance(model, Model)
        rounding_error = float(np.spacing(probes.estimate_model_data_magnitude(model)))
        if cause := checksums.describe_data_change(saved[role], current, rounding_error):
            return role, cause
    return "", ""


def encode_identity(
    model: Density, fingerprints: Mapping[str, Fingerprint], data: Mapping[str, DataChecksums]
) -> Identity:
    """Convert fingerprints and checksums, each by role, to the members of a file."""
    identity = Identity({"up_to_constant": model.up_to_constant}, {})
    for role, (sites_field, data_field, prefix) in _KEYS.items():
        if role in fingerprints:
            identity.header[sites_field], responses, rounding = fingerprints[role]
            identity.arrays.update({f"{prefix}/responses": responses, f"{prefix}/rounding": rounding})
        if role in data:
            graph_hash, arrays = data[role]
            identity.header[data_field] = {"graph": graph_hash, "arrays": [x[:-1] for x in arrays]}
            identity.arrays[f"{prefix}/checksums"] = np.hstack(
                [np.empty((2, 0)), *(x.buckets for x in arrays)]
            )
    return identity


def read_fingerprint(header: Mapping[str, Any], arrays: Mapping[str, np.ndarray], role: str) -> Fingerprint:
    """Read the fingerprint of the "model" or the "guide"."""
    field, _, prefix = _KEYS[role]
    site_specs = [probes.SiteSpec(str(name), str(kind), tuple(shape)) for name, kind, shape in header[field]]
    responses = arrays[f"{prefix}/responses"]
    row_count = len(responses)
    if row_count - len(site_specs) not in (0, 1) or responses.shape != (row_count, 2, 2, probes.PROBE_COUNT):
        raise ValueError("its probes do not match its sites")
    rounding = np.broadcast_to(arrays.get(f"{prefix}/rounding", 0.0), row_count)
    return Fingerprint(site_specs, responses, rounding)


def read_checksums(header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> dict[str, DataChecksums]:
    """Read the checksums of each role that has them."""
    result = {}
    for role, (_, field, prefix) in _KEYS.items():
        if field not in header:
            continue
        specs, buckets = header[field]["arrays"], arrays[f"{prefix}/checksums"]
        edges = np.cumsum([0, *(checksums.count_buckets(shape) for _, _, shape, _ in specs)])
        if buckets.shape != (2, edges[-1]):
            raise ValueError("its checksums do not match its data arrays")
        entries = [
            ArrayChecksum(str(site), bool(is_observed), tuple(shape), str(row_hash), buckets[:, start:end])
            for (site, is_observed, shape, row_hash), start, end in zip(specs, edges, edges[1:], strict=False)
        ]
        result[role] = DataChecksums(str(header[field]["graph"]), entries)
    return result
