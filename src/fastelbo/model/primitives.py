"""The calls by which a model function declares its sites."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastelbo.distributions import Distribution, biject_to
from fastelbo.errors import LimitError, ModelError, TracingError
from fastelbo.graph.discrete.labels import make_label
from fastelbo.graph.node import Shape, broadcast, constant, get_broadcast_shape, placeholder
from fastelbo.graph.tracing import Tracer, as_array, record_operations, to_node
from fastelbo.graph.tracing.conversion import freeze_value
from fastelbo.graph.tracing.data import as_data_array
from fastelbo.graph.tracing.tracer import RECORDING, wrap_node
from fastelbo.model.density import check_dim
from fastelbo.model.observations import expand_to_plates, get_observed_batch_shape, split_missing
from fastelbo.model.parameters import map_tracers
from fastelbo.model.point_masses import get_continuous_part, select_component
from fastelbo.model.sites import Param, Plate, Site, describe_first_row

# Sites on data alone record no operations, so the tracer's limit does not bound them.
MAX_SITES = 10_000
# The elements of one site or plate. A column of so many observations fills 80 GB.
MAX_ELEMENTS = 10**10
# NumPy broadcasts no more axes than this.
MAX_PLATE_AXES = 32


def _check_size(subject: str, shape: Shape) -> None:
    if (size := math.prod(map(int, shape))) > MAX_ELEMENTS:
        raise LimitError(
            f"{subject} has {size:,} elements, and the limit is {MAX_ELEMENTS:,}. Check the sizes of plates "
            "and of sample_shape, and that no column broadcasts against a row; or merge equal rows into "
            "counts"
        )


@dataclass
class TraceContext:
    """The state of the model function that this thread is running.

    A subclass may give latents and params another meaning. `given` overrides params' initial values.
    """

    given: Mapping[str, np.ndarray] = field(default_factory=dict)
    params: dict[str, Param] = field(default_factory=dict)
    sites: dict[str, Site] = field(default_factory=dict)
    plates: list[Plate] = field(default_factory=list)

    def add(self, site: Site) -> None:
        if site.name in self.sites:
            raise ModelError("the name is used twice. Give each site its own, as in f'x_{i}'")
        if len(self.sites) == MAX_SITES:
            raise LimitError(
                f"the model has more than {MAX_SITES:,} sites. Replace Python loops over rows by one site "
                "of a whole array, in an fe.plate"
            )
        # Predictions read the parameters later, after the function may have changed them in place.
        distribution = map_tracers(freeze_value, site.distribution, Tracer | np.ndarray)
        self.sites[site.name] = replace(site, distribution=distribution)

    def add_latent(self, name: str, fn: Distribution) -> Any:
        """Add an unobserved site, and give its value."""
        return _declare_latent(self, name, fn)

    def read_param(self, param: Param) -> Any:
        """Give the value that `fe.param` returns."""
        return as_data_array(param.value.copy()[()])


_TRACE_CONTEXT: ContextVar[TraceContext | None] = ContextVar("run", default=None)


def record_sites(function: Callable[[], Any], run: TraceContext | None = None) -> dict[str, Site]:
    """Run a model function on traced values, and give its sites."""
    run = run or TraceContext()
    token = _TRACE_CONTEXT.set(run)
    try:
        with record_operations():
            function()
    finally:
        _TRACE_CONTEXT.reset(token)
    return run.sites


def get_trace_context(name: str) -> TraceContext:
    run, recording = _TRACE_CONTEXT.get(), RECORDING.get()
    if not isinstance(name, str):
        raise TypeError(f"the name of a site or plate must be a string, not {type(name).__name__}")
    if run is None or recording is None:
        raise ModelError(f"{name!r} is declared outside a model. Write fe.Model(f, data), not f(data)")
    if recording.scans:
        raise TracingError(
            f"{name!r} is declared inside fe.scan. Sample the latents of all steps before the scan and "
            "pass them as xs; return each step's parameters as y, and observe after the scan"
        )
    return run


@contextlib.contextmanager
def declare_site(name: str) -> Iterator[TraceContext]:
    """Give the current run, and put the site's name into any error about the model."""
    run = get_trace_context(name)
    try:
        yield run
    except ModelError as error:
        error.args = (f"site {name!r}: {error}",)
        raise


def sample(
    name: str,
    fn: Distribution,
    obs: Any = None,
    *,
    sample_shape: Shape = (),
    obs_mask: Any = None,
    infer: Mapping[str, Any] | None = None,
) -> Any:
    """Declare a latent variable, or observe data.

    Parameters
    ----------
    name : str
        The site's name, unique within the model.
    fn : Distribution
        It is expanded to the sizes of the enclosing plates.
    obs : array_like, optional
        The observations. Masked entries of a `numpy.ma` array drop out.
    sample_shape : tuple of int
        Leading axes of independent copies.
    obs_mask : array_like of bool, optional
        Where it is false, the observation is missing and becomes a latent. Those latents form the site
        ``name + "_unobserved"``, the rest form ``name + "_observed"``, and `name` holds both.
    infer : dict, optional
        NumPyro's argument. It has no effect, since a discrete latent is summed out anyway.

    Returns
    -------
    array
        The latent's traced value, or the observations.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> def coin(flips):
    ...     bias = sample("bias", dist.Beta(2, 2))
    ...     sample("flips", dist.Bernoulli(bias), obs=flips)
    >>> fe.Model(coin, [1, 0, 1]).dim
    1
    """
    with declare_site(name) as run:
        if not isinstance(fn, Distribution):
            raise TypeError(f"site {name!r} needs a distribution from fastelbo.distributions, not {fn!r}")
        shape = expand_to_plates((*_read_shape(sample_shape), *fn.batch_shape), run.plates)
        _check_size(f"site {name!r}", shape + fn.event_shape)
        fn = fn if shape == fn.batch_shape else fn.expand(shape)
        if obs is None:
            return run.add_latent(name, fn).copy()  # the function may change it in place
        if obs_mask is not None:
            return _impute_missing(run, name, fn, obs, obs_mask)
        _add_observed_site(run, name, fn, obs)
        return as_data_array(obs if isinstance(obs, Tracer | np.ndarray) else as_array(obs))


def _read_shape(sample_shape: Any) -> Shape:
    if not (np.iterable(sample_shape) and all(hasattr(n, "__index__") and n >= 0 for n in sample_shape)):
        raise ModelError(f"sample_shape must be a tuple of integers of at least 0, not {sample_shape!r}")
    return tuple(map(operator.index, sample_shape))


def _make_latent_input(name: str, shape: Shape) -> Any:
    """Make the traced input of a site. One with no elements is data."""
    return wrap_node(constant(np.zeros(shape)) if 0 in shape else placeholder(name, shape))


def compute_batch_log_prob(fn: Distribution, value: Any) -> Any:
    terms = as_array(fn.log_prob(value))
    try:
        return np.broadcast_to(terms, fn.batch_shape)
    except ValueError:
        raise ModelError(
            f"log_prob gives shape {terms.shape}, not the batch shape {fn.batch_shape}"
        ) from None


def _declare_latent(run: TraceContext, name: str, fn: Distribution) -> Any:
    fn.check_parameters()
    shape, plates = fn.batch_shape + fn.event_shape, tuple(run.plates)
    try:
        decomposition, density_error = fn.decompose_unobserved(), None
    except ModelError as error:  # deferred, because a model with obs=None may be used only to simulate
        decomposition, density_error = None, f"site {name!r}: {error}"
    if decomposition:
        continuous = run.add_latent(f"{name}_continuous", get_continuous_part(fn, decomposition))
        return select_component(run, name, fn, decomposition, continuous)
    if fn.is_discrete:
        choice = fn.support.certify(
            wrap_node(constant(np.zeros(shape)) if 0 in shape else make_label(name, shape), int)
        )
        try:
            terms = to_node(compute_batch_log_prob(fn, choice))
        except TracingError:  # it indexes by its value, but can still be drawn from
            terms = None
        run.add(Site(name, "discrete", to_node(choice), plates, fn, terms, density_error=density_error))
        return choice
    transform = biject_to(fn.support)
    z = _make_latent_input(name, tuple(transform.inverse_shape(shape)))
    check_dim(z.size)  # before a transform makes arrays of that size
    value = np.broadcast_to(transform(z), shape)
    site = Site(
        name,
        "latent",
        to_node(value),
        plates,
        fn,
        log_prob=to_node(compute_batch_log_prob(fn, value)),
        unconstrained=to_node(z),
        log_jacobian=to_node(transform.log_abs_det_jacobian(z, value)),
        inverse=transform.inv,
        density_error=density_error,
    )
    run.add(site)
    return value


def _broadcast_observations(run: TraceContext, fn: Distribution, obs: Any) -> tuple[Distribution, Any]:
    """Broadcast `fn` and `obs` to one shape, or raise if their shapes are incompatible."""
    value = as_array(obs)
    shape = get_observed_batch_shape(value.shape, fn.batch_shape, fn.event_shape, run.plates)
    fn = fn if shape == fn.batch_shape else fn.expand(shape)
    return fn, np.broadcast_to(value, shape + fn.event_shape)


def _add_observed_site(run: TraceContext, name: str, fn: Distribution, obs: Any) -> None:
    fn, value = _broadcast_observations(run, fn, obs)
    masked_fn = split_missing(fn, np.ma.getmaskarray(obs)) if np.ma.is_masked(obs) else fn
    masked_fn.check_parameters()
    masked_fn.check_observed(value)
    terms = compute_batch_log_prob(masked_fn, value)
    terms = terms.sum(tuple(range(len(fn.batch_shape), terms.ndim)))
    run.add(Site(name, "observed", to_node(value), tuple(run.plates), masked_fn, to_node(terms)))


def _impute_missing(run: TraceContext, name: str, fn: Distribution, obs: Any, obs_mask: Any) -> Any:
    if fn.is_discrete:
        raise ModelError("obs_mask cannot impute discrete values. Leave them out with .mask(obs_mask)")
    fn, given = _broadcast_observations(run, fn, obs)
    is_observed = np.asarray(as_array(obs_mask))
    if (is_invalid := (is_observed != 0) & (is_observed != 1)).any():
        row = describe_first_row(is_invalid)
        raise ModelError(f"obs_mask must be true or false, but is {is_observed[is_invalid][0]}{row}")
    if get_broadcast_shape(is_observed.shape, fn.batch_shape) != fn.batch_shape or not fn.batch_shape:
        raise ModelError(f"obs_mask has shape {is_observed.shape}, but the batch has shape {fn.batch_shape}")
    missing = np.broadcast_to(is_observed, fn.batch_shape) == 0
    fn.check_parameters()
    _add_observed_site(run, f"{name}_observed", fn.mask(~missing), given)
    decomposition = fn.decompose_unobserved(missing) if missing.any() else None
    prior = get_continuous_part(fn, decomposition) if decomposition else fn
    latent_name = f"{name}_unobserved_continuous" if decomposition else f"{name}_unobserved"

    # The transform sees whole arrays, since its bounds may differ from row to row.
    transform = biject_to(prior.support)
    zeros = as_data_array(np.zeros(transform.inverse_shape(given.shape)))
    z = _make_latent_input(latent_name, zeros[missing].shape)
    scattered = zeros.at[missing].set(z)
    filled = transform(scattered)
    log_jacobian = as_array(transform.log_abs_det_jacobian(scattered, filled))

    def inverse(value: Any) -> Any:
        return transform.inv(as_data_array(np.zeros(given.shape)).at[missing].set(value))[missing]

    site = Site(
        latent_name,
        "latent",
        to_node(filled[missing]),
        distribution=prior,
        log_prob=to_node(compute_batch_log_prob(prior, filled)[missing]),
        unconstrained=to_node(z),
        log_jacobian=to_node(log_jacobian[missing]),
        inverse=inverse,
        rows=missing,
    )
    run.add(site)
    if decomposition:
        imputed = select_component(run, f"{name}_unobserved", fn, decomposition, filled[missing], missing)
        filled = zeros.at[missing].set(imputed)
    merged = np.where(missing.reshape(missing.shape + (1,) * len(fn.event_shape)), filled, given)
    run.add(Site(name, "deterministic", to_node(merged), tuple(run.plates)))
    return as_data_array(merged)


def factor(name: str, log_factor: Any) -> None:
    """Add every element of `log_factor` to the log density.

    As in NumPyro, it is first broadcast to the enclosing plates.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> def smooth():
    ...     x = sample("x", dist.Normal(np.zeros(5), 1))
    ...     factor("penalty", -0.5 * np.diff(x) ** 2)
    >>> fe.Model(smooth).sites["penalty"].shape
    (4,)
    """
    with declare_site(name) as run:
        terms = to_node(log_factor)
        terms = broadcast(
            terms, get_observed_batch_shape(terms.shape, expand_to_plates((), run.plates), (), run.plates)
        )
        run.add(Site(name, "factor", terms, tuple(run.plates), log_prob=terms))


def deterministic(name: str, value: Any) -> Any:
    """Record a function of the latents under a name, so that draws include it, and return it.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> model = fe.Model(lambda: deterministic("square", sample("x", dist.Normal(0, 1)) ** 2))
    >>> float(model.constrain([3.0])["square"])
    9.0
    """
    with declare_site(name) as run:
        run.add(Site(name, "deterministic", to_node(value), tuple(run.plates)))
    return value


class plate:
    """A block whose sites are repeated, independently, along one axis.

    Parameters
    ----------
    name : str
        The axis's name.
    size : int
        Its length.
    subsample_size : int, optional
        The rows in each of `fit`'s minibatches. The model's density always covers every row.
    dim : int, optional
        The axis, counted back from the end of the batch shape. By default, the last one that no
        enclosing plate has.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> def effects():
    ...     with plate("county", 3), plate("year", 2):
    ...         sample("effect", dist.Normal(0, 1))
    >>> fe.Model(effects).site_shapes
    {'effect': (2, 3)}
    """

    def __init__(
        self, name: str, size: int, subsample_size: int | None = None, dim: int | None = None
    ) -> None:
        used_dims = {outer.dim for outer in get_trace_context(name).plates}
        if dim is None:
            dim = max(set(range(-len(used_dims) - 1, 0)) - used_dims)
        if shape := getattr(size, "shape", ()):
            raise ModelError(f"plate {name!r}: size must be one integer, not an array of shape {shape}")
        if not hasattr(size, "__index__") or operator.index(size) < 0:
            raise ModelError(f"plate {name!r}: size must be an integer of at least 0, not {size!r}")
        _check_size(f"plate {name!r}", (size,))
        if operator.index(dim) >= 0:
            raise ModelError(f"plate {name!r}: dim counts from the end and must be negative, not {dim}")
        if dim < -MAX_PLATE_AXES:
            raise LimitError(
                f"plate {name!r}: dim is {dim:,}, and the limit is {-MAX_PLATE_AXES}. It is the plate's "
                "axis, counted from the end, and not its size"
            )
        if subsample_size is not None and (not hasattr(subsample_size, "__index__") or subsample_size < 1):
            raise ModelError(
                f"plate {name!r}: subsample_size must be a positive integer, not {subsample_size!r}"
            )
        self._plate = Plate(name, operator.index(size), operator.index(dim), subsample_size)

    def __enter__(self) -> np.ndarray:
        own = self._plate
        plates = get_trace_context(own.name).plates
        for outer in plates:
            if outer.dim == own.dim:
                raise ModelError(f"plates {outer.name!r} and {own.name!r} both have dim={own.dim}; set dim=")
        plates.append(own)
        return as_data_array(np.arange(own.size))

    def __exit__(self, *exception: object) -> None:
        get_trace_context(self._plate.name).plates.pop()
