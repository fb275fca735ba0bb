"""A model of another library, as sites in fastelbo's graph."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastelbo.distributions import Distribution
from fastelbo.distributions.constraints import Constraint
from fastelbo.errors import LimitError, ModelError
from fastelbo.graph.node import Shape, get_broadcast_shape
from fastelbo.graph.tracing import as_array, to_node
from fastelbo.graph.traversal import sort_topologically
from fastelbo.interop.foreign import ForeignDensity, Source
from fastelbo.interop.operations import UntranslatedError
from fastelbo.interop.verification import JointDensity, verify_translation
from fastelbo.model import Density, Model
from fastelbo.model.capture.scope import Scope
from fastelbo.model.primitives import TraceContext, declare_site
from fastelbo.model.sites import Kind, Site
from fastelbo.results.serialisation import fingerprint, probes

_MAX_SAFE_NODES, _MAX_SAFE_LINES = 300, 3000  # a model below either is within the compiler's limits


class Bijection(NamedTuple):
    """A latent's traced coordinates, its value, and the transform's log Jacobian and inverse."""

    z: Any
    value: Any
    log_jacobian: Any
    inverse: Callable[[Any], Any]


class _NamedConstraint(Constraint):
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


class DensityOnlyDistribution(Distribution):
    """A distribution with no equivalent. It has the translated terms of one value, and no sampler."""

    terms: Any

    @staticmethod
    def from_terms(name: str, support: str, terms: Any, is_proper: bool = True) -> DensityOnlyDistribution:
        formula = type(name, (DensityOnlyDistribution,), {})(np.shape(terms))
        formula.terms, formula.support, formula.is_proper = terms, _NamedConstraint(support), is_proper
        return formula

    def sample(self, shape: Any = (), *, seed: Any = None) -> np.ndarray:
        raise NotImplementedError(
            f"only the density of {type(self).__name__} was imported. Simulate with the model's own library"
        )


@dataclass(frozen=True, eq=False)
class _ImportedSite(Site):
    """Its axes have the library's names, which need not come from plates."""

    axis_names: tuple[str | None, ...] = ()

    @property
    def dims(self) -> tuple[str | None, ...]:
        return (None,) * (self.value.ndim - len(self.axis_names)) + self.axis_names


def make_point_mass_error(name: str, distribution: str) -> ModelError:
    """The libraries' own log densities drop such a mass, so no comparison with them detects it."""
    return ModelError(
        f"site {name!r} is a continuous latent, but {distribution} has a point mass, which a density on "
        "continuous coordinates would drop. Observe or mask the site, or model the mass with a discrete site"
    )


class TranslatableSource(Source):
    """A source whose graph can be translated.

    Attributes
    ----------
    discrete_sites : list of str
        The discrete latents, which are summed out and have no coordinates in z.
    dtype : type
        The precision in which the library evaluates the model.
    """

    discrete_sites: list[str]
    dtype: type = np.float64

    @abstractmethod
    def __call__(self) -> None:
        """Translate each site and pass it to `add_site`, or raise `UntranslatedError`."""

    @abstractmethod
    def with_data(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TranslatableSource:
        """Return the same model on other data."""

    @abstractmethod
    def iterate_references(self) -> Iterator[JointDensity]:
        """Yield the library's own joint density, in forms of increasing compilation cost and authority."""

    def with_format_1_coordinates(self) -> TranslatableSource:
        """Return the same model in the coordinates that fits of file format 1 use."""
        return self

    def prepare_fallback(self) -> None:
        """Prepare to run on the library's own gradient, with the current values of the data."""

    def compute_log_prob(self, fn: Distribution, value: Any) -> Any:
        """Return the terms that the library computes for the distribution that `fn` is equivalent to."""
        return fn.log_prob(value)

    def add_site(
        self,
        name: str,
        kind: Kind,
        value: Any,
        fn: Distribution | None = None,
        bijection: Bijection | None = None,
        scale: Any = 1.0,
    ) -> None:
        """Add a site to the model that is being traced. The `value` of a factor is its terms."""
        with declare_site(name) as context:
            if type(context).add_latent is not TraceContext.add_latent:
                raise ModelError(
                    "a Guide cannot set the latents of an imported model. Choose a family= instead"
                )
            value, fields = as_array(value), dict[str, Any]()
            if kind == "factor":
                fields["log_prob"] = to_node(scale * value)
            elif isinstance(fn, DensityOnlyDistribution):
                fields.update(distribution=fn, log_prob=to_node(scale * fn.terms))
            elif fn is not None:
                fn = fn.expand(get_broadcast_shape(fn.batch_shape, _get_batch_shape(value, fn)))
                fn.check_parameters()
                if kind == "observed":
                    fn.check_observed(value := np.broadcast_to(value, fn.shape()))
                terms = np.broadcast_to(as_array(self.compute_log_prob(fn, value)), fn.batch_shape)
                fields.update(distribution=fn, log_prob=to_node(scale * terms))
            if bijection:
                z, log_jacobian = to_node(bijection.z), to_node(bijection.log_jacobian)
                fields.update(unconstrained=z, log_jacobian=log_jacobian, inverse=bijection.inverse)
            axis_names = self.dims.get(name, ())
            context.add(_ImportedSite(name, kind, to_node(value), axis_names=axis_names, **fields))


def _get_batch_shape(value: Any, fn: Distribution) -> Shape:
    return value.shape[: max(value.ndim - fn.event_dim, 0)]


class _ImportedDensity(Density):
    """Pickles as its source, which is imported again, and as a fingerprint to check the result."""

    _source: Any

    @cached_property
    def _fingerprint(self) -> fingerprint.Fingerprint:
        return fingerprint.compute_fingerprint(
            probes.make_model_prober(self), probes.make_fixed_probe_points(self.dim)
        )

    def _with_format_1_coordinates(self) -> Density:
        source = self._source.with_format_1_coordinates()
        return self if source is self._source else import_model(source)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_model, (self._source, self._fingerprint)


def _unpickle_model(source: TranslatableSource, expected: fingerprint.Fingerprint) -> Density:
    model = import_model(source)
    if cause := fingerprint.describe_difference(
        expected, probes.make_model_prober(model), probes.make_fixed_probe_points(model.dim)
    ):
        raise ModelError(
            f"the {source.library} model is not the one that was pickled: {cause}. A pickle holds the "
            "model's arguments, but not global or closure variables, so pass the data as arguments"
        )
    return model


class UntranslatedModel(_ImportedDensity, ForeignDensity):
    """An imported model that runs on its library's gradient."""


class TranslatedModel(_ImportedDensity, Model):
    """An imported model that runs on fastelbo's kernels."""

    def __init__(self, source: TranslatableSource) -> None:
        self._source, self.coords = source, source.coords
        super().__init__(source)

    def _call_function(self, scope: Scope) -> None:
        with np.errstate(all="ignore"):
            self._source()

    def with_data(self, /, *args: Any, **kwargs: Any) -> Any:
        return import_model(self._source.with_data(args, kwargs))

    def __repr__(self) -> str:
        source, (_, _, table) = self._source, super().__repr__().partition("\n")
        size = f"{self.dim:,} unconstrained dimension{'s' * (self.dim != 1)}"
        return f"{source.library} model {source.name}, with {size}\nIt runs on fastelbo's kernels.\n{table}"


def import_model(source: TranslatableSource) -> Density:
    """Translate `source` for the kernels, or fall back to its library's gradient."""
    try:
        model = _build_translated_model(source)
        verify_translation(model, source.iterate_references(), source.library, source.dtype)
        return model
    except UntranslatedError as error:
        cause = error
    if source.discrete_sites:
        raise ModelError(
            f"the discrete site {source.discrete_sites[0]!r} cannot be summed out, since {cause.reason}. "
            "Sum it out in the model, as a mixture or with logsumexp"
        )
    source.prepare_fallback()
    return UntranslatedModel(source, cause)


def _build_translated_model(source: TranslatableSource) -> TranslatedModel:
    try:
        model = TranslatedModel(source)
        is_large = not source.discrete_sites and len(sort_topologically([model.graph])) > _MAX_SAFE_NODES
        if is_large and model.source().count("\n") > _MAX_SAFE_LINES:
            model._target(True, False)  # the kernel that a fit uses; this raises now if it is too long
    except LimitError as error:
        raise UntranslatedError("so long a Python loop") from error
    return model
