"""What a saved fit holds. docs/saved-format.md has the format, which later releases must read."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np

from fastelbo.approximations.flow import Flow
from fastelbo.approximations.gaussian import Family, FullRank, LowRank, MeanField, SparsePrecision
from fastelbo.approximations.guides import Guide
from fastelbo.errors import ModelError
from fastelbo.estimators import Estimate
from fastelbo.estimators.pareto import PsisResult
from fastelbo.fitting import Outcome, Reason, Trace
from fastelbo.model import Density, Model
from fastelbo.results.correction import CheckedPosterior, Correction, Method, SiteDiagnostics
from fastelbo.results.serialisation import archive, fingerprint, identity, probes
from fastelbo.results.serialisation.archive import FilePath
from fastelbo.results.serialisation.identity import Identity

# A file names its q by one of these keys, and never by anything to import.
_CLASSES: dict[str, Callable[..., Family]] = {
    "MeanField": MeanField,
    "FullRank": FullRank,
    "LowRank": LowRank,
    "SparsePrecision": SparsePrecision,
    "Flow": Flow._from_arrays,
}
_TRACE = ("gradients", "seconds", "elbo")
_CORRECTION = ("method", "message", "gradient_evaluations", "thin")
_WEIGHTS = ("log_weights", "khat", "ess")
# Files of release 0.1 have no "dropped_correlations" field, and record it only by this sentence in "message".
_RELEASED_DROPPED_CORRELATIONS = (
    "The model has more correlations than q can afford to hold, so some SDs may be too small."
)
_NUMPY_LOAD_HINT = (
    "numpy.load(path) needs no model, and has the arrays of q under 'q/' and params under 'params/'"
)


class SavedFit(NamedTuple):
    """The contents of a saved fit. `diagnostics` are present if they cannot safely be computed later."""

    model: Density
    outcome: Outcome
    seed: int
    diagnostics: tuple[Estimate, PsisResult] | None
    checked: CheckedPosterior | None = None


def compute_fit_identity(model: Density, q: Family | Guide, seed: int) -> Identity:
    """Probe a model, and its guide if q is one, at the fitted params. Also compute their data's checksums."""
    guide = q if isinstance(q, Guide) else None
    arrays = {} if isinstance(q, Guide) else {"probe/z": probes.draw_probe_points(model, q, seed)}
    fingerprints = {
        role: fingerprint.compute_fingerprint(prober, z)
        for role, (prober, z) in _make_probers(model, guide, arrays).items()
    }
    data = identity.compute_data_checksums(probes.make_param_independent_probers(model, guide))
    result = identity.encode_identity(model, fingerprints, data)
    return Identity(result.header, arrays | result.arrays)


def save_fit(path: FilePath, fit: SavedFit, fit_identity: Identity) -> None:
    """Write a fit, with the identity of its model."""
    model, outcome, seed, diagnostics, checked = fit
    q = outcome.q
    if type(q) not in (Guide, Flow, *_CLASSES.values()):
        raise TypeError(f"a fit whose q is a {type(q).__name__} cannot be saved")
    params = q._get_params(model)
    header: dict[str, Any] = {
        "q": type(q).__name__,
        "family": outcome.family,
        "reason": outcome.reason.value,
        "message": outcome.message,
        "dropped_correlations": bool(outcome.dropped_correlations),
        "gradient_evaluations": int(outcome.gradient_evaluations),
        "seed": str(seed),  # many JSON readers round integers of 64 bits
        "params": list(params),  # their names may hold anything, so the arrays go by number
    }
    arrays = {f"trace/{name}": getattr(outcome.trace, name) for name in _TRACE}
    arrays |= {f"params/{k}": value for k, value in enumerate(params.values())}
    arrays |= {f"q/{name}": value for name, value in q._to_arrays().items()}
    if diagnostics:
        elbo, weights = diagnostics
        arrays["diagnostics/elbo"] = np.array([elbo.value, elbo.stderr])
        arrays |= {f"diagnostics/{name}": getattr(weights, name) for name in _WEIGHTS}
    if checked:
        arrays["check/elbo"] = np.array([checked.elbo.value, checked.elbo.stderr])
    if checked and (correction := checked.correction):
        header["correction"] = {name: getattr(correction, name) for name in _CORRECTION}
        arrays |= {"correction/points": correction.points, "correction/diagnostics": correction._table}
    archive.write_archive(path, header | fit_identity.header, arrays | fit_identity.arrays)


def restore_fit(path: FilePath, model: Density, guide: Any, strict: bool) -> SavedFit:
    """Read a fit, with the model at its fitted params. Unless `strict`, it may be another model's."""
    header, arrays = archive.read_archive(path)
    if "checkpoint" in header:
        raise ValueError(f"{path} is a checkpoint, not a saved fit. Pass it to fit as checkpoint= to resume")
    with archive.translate_parse_errors(path):
        is_guided = header["q"] == "Guide"
        q: Any = None if is_guided else _read_probed_family(header["q"], arrays)
        params = {str(name): arrays[f"params/{k}"] for k, name in enumerate(header.get("params", ()))}
        reason, gradients = Reason(header["reason"]), operator.index(header["gradient_evaluations"])
        family, message, seed = str(header["family"]), str(header["message"]), int(header["seed"])
        dropped = bool(header.get("dropped_correlations", _RELEASED_DROPPED_CORRELATIONS in message))
        trace = Trace(**{name: arrays[f"trace/{name}"] for name in _TRACE})
        diagnostics = _read_diagnostics(arrays)
        roles = ("model", "guide") if is_guided else ("model",)
        saved = {role: identity.read_fingerprint(header, arrays, role) for role in roles}
        saved_data = identity.read_checksums(header, arrays)
    if is_guided and guide is None:
        raise ValueError(f"{path} is a fit of a guide, whose code it does not hold: pass guide=")
    if not is_guided and guide is not None:
        raise ValueError(f"{path} is a fit of a family: leave out guide=")

    try:
        if header["version"] == 1:
            model = model._with_format_1_coordinates()
        if isinstance(model, Model):
            model = model.with_own_params(params)
        if is_guided:
            q = guide = (guide if isinstance(guide, Guide) else Guide(guide)).with_params(params)
        probers = _make_probers(model, guide, arrays)
    except ModelError as error:
        raise ModelError(f"the saved fit cannot be applied: {error}. {_NUMPY_LOAD_HINT}") from error
    up_to_constant = model.up_to_constant or bool(header.get("up_to_constant"))
    outcome = Outcome(q, family, reason is Reason.CONVERGED, reason, message, gradients, trace, dropped)
    for role, (prober, z) in probers.items():
        if cause := fingerprint.describe_difference(saved[role], prober, z, up_to_constant):
            if not is_guided and fingerprint.describe_layout_mismatch(saved[role], prober, z):
                raise ModelError(f"the saved fit is not of this {role}: {cause}. {_NUMPY_LOAD_HINT}")
            break
    if not cause and saved_data:
        data_probers = probes.make_param_independent_probers(model, guide)
        role, cause = identity.find_data_change(saved_data, model, data_probers)
    if not cause:
        with archive.translate_parse_errors(path):
            return SavedFit(model, outcome, seed, diagnostics, _read_check(header, arrays, model))
    if strict:
        raise ModelError(
            f"the saved fit is not of this {role}: {cause}. To load it anyway, pass strict=False"
        )
    message = f"The fit was saved with another {role}: {cause}."
    outcome = replace(outcome, converged=False, reason=Reason.UNRECOGNISED, message=message)
    return SavedFit(model, outcome, seed, None)


def _make_probers(
    model: Any, guide: Guide | None, arrays: dict[str, np.ndarray]
) -> dict[str, tuple[probes.Prober, np.ndarray]]:
    """Return each role's prober and points. Draws of a guide would make the file as large as the data."""
    if guide is None:
        return {"model": (probes.make_model_prober(model), arrays["probe/z"])}
    probers = probes.make_guided_probers(model, guide)
    return {role: (prober, probes.make_fixed_probe_points(prober.dim)) for role, prober in probers.items()}


def read_family(kind: str, arrays: dict[str, np.ndarray]) -> Family:
    return _CLASSES[kind](**{name[2:]: array for name, array in arrays.items() if name.startswith("q/")})


def _read_probed_family(kind: str, arrays: dict[str, np.ndarray]) -> Family:
    q = read_family(kind, arrays)
    if arrays["probe/z"].shape != (probes.PROBE_COUNT, q.dim):
        raise ValueError("its probes do not match its q")
    return q


def _read_check(
    header: dict[str, Any], arrays: dict[str, np.ndarray], model: Density
) -> CheckedPosterior | None:
    if "check/elbo" not in arrays:
        return None
    correction = None
    if "correction" in header:
        method, message, gradient_count, thin = (header["correction"][name] for name in _CORRECTION)
        points, table = (
            arrays[f"correction/{name}"].astype(float, copy=False) for name in ("points", "diagnostics")
        )
        if (
            method not in get_args(Method.__value__)
            or operator.index(thin) < 1
            or points.shape[2:] != (model.dim,)
            or bool(points.size) == (method == "none")
            or table.shape != (len(SiteDiagnostics._fields), model.dim)
        ):
            raise ValueError("its correction does not match its q")
        correction = Correction(
            method, str(message), points, operator.index(gradient_count), table, model.site_shapes, thin
        )
    return CheckedPosterior(Estimate(*arrays["check/elbo"]), correction)


def _read_diagnostics(arrays: dict[str, np.ndarray]) -> tuple[Estimate, PsisResult] | None:
    if "diagnostics/elbo" not in arrays:
        return None
    log_weights, khat, ess = (arrays[f"diagnostics/{name}"] for name in _WEIGHTS)
    return Estimate(*arrays["diagnostics/elbo"]), PsisResult(log_weights, float(khat), float(ess))
