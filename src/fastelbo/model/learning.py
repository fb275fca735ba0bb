"""The calls by which a model or guide declares values to be learned, and the rows that it reads."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.arguments import to_real_array
from fastelbo.distributions import biject_to, constraints
from fastelbo.errors import ModelError
from fastelbo.graph.tracing.tracer import contains_tracer
from fastelbo.model.parameters import list_traced_parameters
from fastelbo.model.primitives import declare_site, get_trace_context
from fastelbo.model.sites import Param


def param(
    name: str,
    init_value: Any = None,
    *,
    constraint: constraints.Constraint = constraints.real,
    event_dim: int | None = None,
) -> Any:
    """Declare an array that `fit` sets to whatever maximises the ELBO.

    Parameters
    ----------
    name : str
        A name that is declared again, in the model or its guide, gives the same array.
    init_value : array_like or callable
        Where a fit starts. A callable gets a `numpy.random.Generator` that the name seeds.
    constraint : Constraint, default real
        The set that the values stay inside.
    event_dim : int, optional
        NumPyro's argument. It has no effect, since the param's rows are found from how it is used.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> def effects(y):
    ...     spread = param("spread", 1.0, constraint=dist.constraints.positive)
    ...     fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(np.zeros(2), spread)), 1), obs=y)
    >>> dict(fe.Model(effects, [1.0, 3.0]).params)
    {'spread': array(1.)}
    """
    with declare_site(name) as run:
        if name not in run.params:
            if list_traced_parameters(constraint):
                raise ModelError("a param's constraint cannot depend on latents or on other params")
            value = _resolve_param_value(name, init_value, run.given.get(name))
            run.params[name] = Param(name, value, _unconstrain_param(value, constraint), constraint)
        return run.read_param(run.params[name])


def _unconstrain_param(value: np.ndarray, constraint: constraints.Constraint) -> np.ndarray:
    with np.errstate(all="ignore"):
        is_inside = np.all(constraint.check(value))
        unconstrained = np.asarray(biject_to(constraint).inv(value) if is_inside else np.nan)
    if not np.isfinite(unconstrained).all():
        raise ModelError(f"the param's value is not strictly inside its constraint, {constraint}")
    return unconstrained


def check_param(declared: Param, value: np.ndarray) -> None:
    """Raise unless a param can take this value."""
    try:
        _unconstrain_param(_resolve_param_value(declared.name, declared.value, value), declared.constraint)
    except ModelError as error:
        raise ModelError(f"site {declared.name!r}: {error}") from None


def _resolve_param_value(name: str, init_value: Any, given: np.ndarray | None) -> np.ndarray:
    if callable(init_value):
        init_value = init_value(np.random.default_rng(zlib.crc32(name.encode())))
    if init_value is None and given is None:
        raise ModelError("the param needs an initial value")
    if contains_tracer(init_value):
        raise ModelError("a param's initial value cannot depend on latents or on other params")
    if given is None:
        return read_params({name: init_value})[name]
    if init_value is not None and np.shape(init_value) != given.shape:
        raise ModelError(
            f"the param has shape {np.shape(init_value)}, but its given value has {given.shape}. "
            "A param with an entry for each row does not carry over to other rows"
        )
    return given


def read_params(params: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """Check values by name, and give read-only copies."""
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict of arrays by name, not {type(params).__name__}")
    result = {}
    for name, value in params.items():
        result[name] = array = (
            np.array(to_real_array(value, f"param {name!r}")).reshape(np.shape(value)).copy()
        )
        if not np.isfinite(array).all():
            raise ValueError(f"param {name!r} must be finite")
        array.flags.writeable = False
    return result


def subsample(data: Any, event_dim: int) -> Any:
    """Mark `data` as having a row for each index of the enclosing plates, and return it.

    A model function always sees every row. In a fit by minibatches, each step computes only its own.

    Parameters
    ----------
    data : array_like
    event_dim : int
        How many of its last axes lie to the right of the plates.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> def unit(y):
    ...     z = fe.sample("z", dist.Normal(0, 1))
    ...     with fe.plate("row", len(y), subsample_size=2):
    ...         fe.sample("y", dist.Normal(z, 1), obs=subsample(y, event_dim=0))
    >>> fe.Model(unit, [1.0, 2.0, 3.0]).sites["y"].shape
    (3,)
    """
    shape = np.shape(data)
    if not 0 <= event_dim <= len(shape):
        raise ModelError(f"subsample: event_dim is {event_dim}, but the data have shape {shape}")
    for plate in get_trace_context("subsample").plates:
        axis = len(shape) - event_dim + plate.dim
        if axis >= 0 and shape[axis] not in (1, plate.size):
            raise ModelError(
                f"subsample: plate {plate.name!r} has size {plate.size}, but axis {axis} of the data has "
                f"length {shape[axis]}. Check event_dim"
            )
    return data
