"""A model function with its data, and the values of its sites by name."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastelbo._native.arguments import check_draw_count, check_points
from fastelbo.errors import ModelError
from fastelbo.graph.flat_layout import join_points, split_points
from fastelbo.graph.streams import guard_sources
from fastelbo.model import coordinates, predictive
from fastelbo.model.capture.outlines import GraphSignature
from fastelbo.model.capture.scope import Scope, SharedSnapshotError
from fastelbo.model.capture.snapshots import Snapshots
from fastelbo.model.discrete import find_label_dependencies
from fastelbo.model.evaluation import evaluate_nodes
from fastelbo.model.learning import read_params
from fastelbo.model.primitives import TraceContext, record_sites
from fastelbo.model.sites import Site, format_site_table
from fastelbo.model.traced import TracedDensity
from fastelbo.seeds import Seed, make_generator


class Model(TracedDensity):
    """The joint density of a model function's latents and observations.

    The function runs once, here, on traced values. Its data, whether arguments or variables around it,
    are copied, so later changes to them have no effect. Memory maps and Dask arrays are streamed instead.

    Parameters
    ----------
    f : callable
        Declares sites with `sample`, `factor` and `deterministic`.
    *args, **kwargs
        Passed on to `f`.

    Attributes
    ----------
    dim : int
        The number of unconstrained coordinates. Latents lie in order of appearance, each in C order.
    sites : mapping
        Each `Site` by name, in order of appearance.
    params : mapping
        The value of each `param`. Until a fit sets them, these are the initial values.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> def unit(y):
    ...     mean = fe.sample("mean", dist.Normal(0, 1))
    ...     fe.sample("y", dist.Normal(mean, 1), obs=y)
    >>> model = Model(unit, [1.0, 3.0])
    >>> model.log_density_and_grad([0.0])[1]
    array([4.])
    >>> print(model)
    Model unit, with 1 unconstrained dimension
    site  kind      shape  distribution  support
    mean  latent    ()     Normal        real
    y     observed  (2,)   Normal        real
    """

    def __init__(self, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not callable(f):
            raise TypeError(f"the first argument must be the model function, not {type(f).__name__}")
        self._trace_function(f, args, kwargs, {}, {}, Snapshots())

    def _trace_function(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        captured: dict[Any, Any],
        params: Mapping[str, np.ndarray],
        snapshots: Snapshots | None,
    ) -> None:
        """Trace a function. `snapshots` copies the data, or is None if they are snapshots already.

        `captured` is as for a `Scope`.
        """
        if snapshots is not None:
            args, kwargs = snapshots.copy_argument((args, kwargs))
            captured = snapshots.copy_variable(captured)
        self._function, self._args, self._kwargs = function, args, kwargs
        # Few functions write to their data, so large arrays are copied only after an attempt without copies.
        for shares_snapshots in True, False:
            self._captured = dict(captured)
            run, scope = TraceContext(params), Scope(self._captured, snapshots, shares_snapshots)
            with contextlib.suppress(SharedSnapshotError):
                self.sites = frozendict(record_sites(functools.partial(self._call_function, scope), run))
                break
        self.params = frozendict({name: param.value for name, param in run.params.items()})
        self._unfitted = frozenset(run.params.keys() - params.keys())  # those at their initial values
        self._sources = scope.sources
        super().__init__(self.sites.values())

    def _derive_model(
        self, args: Any, kwargs: Any, captured: Any, changed: Mapping[str, np.ndarray], snapshots: Any = None
    ) -> Model:
        """Make a model of the same class, function and params, except for the params in `changed`."""
        model = type(self).__new__(type(self))
        model._trace_function(self._function, args, kwargs, captured, {**self.params, **changed}, snapshots)
        model._unfitted |= self._unfitted - changed.keys()
        return model

    @cached_property
    def _graph_signature(self) -> GraphSignature:
        return GraphSignature(self.sites)

    def _check_repeatable(self) -> None:
        """Raise unless a new trace with the original inputs records the same graph.

        This needs a separate trace, since a guide or other params change the graph.
        """
        with guard_sources(self._sources):
            sites = record_sites(
                lambda: self._call_function(Scope(self._captured)), TraceContext(self.params)
            )
        self._graph_signature.check_same(GraphSignature(sites))

    def _retrace(self, run: TraceContext) -> dict[str, Site]:
        """Run the function again on the same data, with the meaning that `run` gives latents and params."""
        self._check_repeatable()
        return record_sites(lambda: self._call_function(Scope(self._captured)), run)

    def __getstate__(self) -> tuple[Any, ...]:
        self._check_repeatable()  # here too, since a process pool cannot report errors in unpickling
        parts = self._function, self._args, self._kwargs, self._captured, dict(self.params)
        return *parts, self._unfitted, self._graph_signature

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        function, args, kwargs, captured, params, unfitted, signature = state
        self._trace_function(function, args, kwargs, captured, read_params(params), Snapshots())
        self._unfitted = unfitted
        signature.check_same(self._graph_signature)

    def _call_function(self, scope: Scope) -> None:
        scope.call(self._function, self._args, self._kwargs)

    def with_data(self, /, *args: Any, **kwargs: Any) -> Model:
        """Make a model of the same function on other arguments. Data of the same form need no compiling.

        Examples
        --------
        >>> import fastelbo as fe
        >>> from fastelbo import distributions as dist
        >>> model = Model(lambda loc: fe.sample("x", dist.Normal(loc, 1)), [0.0, 1.0])
        >>> model.with_data([0.0, 1.0, 2.0]).dim
        3
        """
        return self._derive_model(args, kwargs, {}, {}, Snapshots())

    def with_params(self, params: Mapping[str, ArrayLike]) -> Model:
        """Make the same model with other values for some or all of its params.

        Examples
        --------
        >>> import fastelbo as fe
        >>> from fastelbo import distributions as dist
        >>> model = Model(lambda: fe.sample("x", dist.Normal(fe.param("centre", 0.0), 1)))
        >>> model.with_params({"centre": 2.0}).log_density_and_grad([0.0])[1]
        array([2.])
        """
        given = read_params(params)
        if unknown := [name for name in given if name not in self.params]:
            raise ModelError(f"the model has no param {unknown[0]!r}; its params are {list(self.params)}")
        if not given:
            return self
        self._check_repeatable()
        return self._derive_model(self._args, self._kwargs, self._captured, given)

    def with_own_params(self, params: Mapping[str, ArrayLike]) -> Model:
        """Do as `with_params`, but ignore names that the model lacks, such as a guide's in `Fit.params`.

        Examples
        --------
        >>> import fastelbo as fe
        >>> from fastelbo import distributions as dist
        >>> model = Model(lambda: fe.sample("x", dist.Normal(fe.param("centre", 0.0), 1)))
        >>> dict(model.with_own_params({"centre": 2.0, "guide_loc": 1.0}).params)
        {'centre': array(2.)}
        """
        return self.with_params({name: value for name, value in params.items() if name in self.params})

    def constrain(self, z: ArrayLike) -> dict[str, NDArray[np.float64]]:
        """Turn points of shape (dim,) or (n, dim) into the values of latent and deterministic sites.

        A point does not fix the discrete sites, nor what depends on them, so those are left out.

        Examples
        --------
        >>> import fastelbo as fe
        >>> from fastelbo import distributions as dist
        >>> Model(lambda: fe.sample("p", dist.Beta(1, 1))).constrain([[0.0]])
        {'p': array([0.5])}
        """
        z = check_points(z, self.dim)
        sites = [site for site in self._sites if site.kind in ("latent", "deterministic")]
        dependencies = find_label_dependencies([site.value for site in sites])
        names = [site.name for site in sites if not dependencies[site.value]]
        return _reshape_draws(self._compute_site_values(np.atleast_2d(z), None, names), z.shape[:-1])

    def _compute_site_values(
        self, z: NDArray[np.float64], seed: Seed, names: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        if names is None:
            names = [site.name for site in self._sites if site.kind not in ("observed", "factor")]
        nodes = [self.sites[name].value for name in names]
        predictive.check_result_size(len(z), nodes)
        known = split_points(z, self.latents)
        labels = (
            self._marginalisation.draw(known, len(z), make_generator(seed))
            if any(find_label_dependencies(nodes).values())
            else {}
        )
        values = evaluate_nodes(nodes, known | labels, len(z))
        return {
            name: value.astype(np.int64) if self.sites[name].kind == "discrete" else value
            for name, value in zip(names, values, strict=True)
        }

    def discrete_probabilities(self, draws: Mapping[str, ArrayLike]) -> dict[str, NDArray[np.float64]]:
        """Give the posterior probability of each value of each discrete site, averaged over `draws`.

        Parameters
        ----------
        draws : mapping
            Values of the continuous latents by site name, as `Fit.sample` gives them. Any of the discrete
            sites are ignored.

        Returns
        -------
        dict
            For each site, an array of its shape with a last axis of values, from its lowest to its highest.

        Examples
        --------
        >>> import fastelbo as fe
        >>> from fastelbo import distributions as dist
        >>> def switch(y):
        ...     fe.sample("y", dist.Normal(fe.sample("on", dist.Bernoulli(0.5)), 1), obs=y)
        >>> Model(switch, 1.0).discrete_probabilities({})["on"].round(4)
        array([0.3775, 0.6225])
        """
        self._check_fitted()
        given, shape = self._read_continuous_values(draws)
        return self._marginalisation.compute_probabilities(
            predictive.collect_latent_values(self._sites, given), math.prod(shape)
        )

    def _check_fitted(self) -> None:
        """Draws hold no params, so those of a fit would be wrong with the model that was passed to it."""
        if self._unfitted:
            raise ModelError(
                f"the param {min(self._unfitted)!r} still has its initial value, since a fit does not change "
                "the model it is given. Use fit.model, which has the fitted values, or model.with_params"
            )

    def _read_continuous_values(
        self, draws: Mapping[str, ArrayLike]
    ) -> tuple[dict[Site, np.ndarray], tuple[int, ...]]:
        """Values of discrete sites may come from other rows, so their shapes are not checked."""
        if isinstance(draws, Mapping):
            discrete = {site.name for site in self._sites if site.kind == "discrete"}
            draws = {name: value for name, value in draws.items() if name not in discrete}
        return coordinates.read_site_values(self.sites, draws)

    def unconstrain(
        self, values: Mapping[str, ArrayLike], default: ArrayLike | None = None
    ) -> NDArray[np.float64]:
        """Turn values by site name, each perhaps with leading axes of draws, into points.

        Latents that `values` lacks take their coordinates from the point `default`.

        Examples
        --------
        >>> import fastelbo as fe
        >>> from fastelbo import distributions as dist
        >>> Model(lambda: fe.sample("scale", dist.HalfNormal(1))).unconstrain({"scale": 1.0})
        array([0.])
        """
        given, shape = self._read_continuous_values(values)
        defaults = {}
        if default is not None:
            default = check_points(default, self.dim)
            shape = np.broadcast_shapes(shape, default.shape[:-1])
            rows = np.broadcast_to(default, (*shape, self.dim)).reshape(math.prod(shape), self.dim)
            defaults = split_points(rows, self.latents)
        point_count = math.prod(shape)
        given = {site: np.broadcast_to(value, (point_count, *site.shape)) for site, value in given.items()}
        return join_points(coordinates.unconstrain_sites(self._sites, given, defaults), point_count).reshape(
            *shape, self.dim
        )

    def prior_predictive(self, n: int, *, seed: Seed = None) -> dict[str, np.ndarray]:
        """Simulate `n` times from the priors, and give every latent, deterministic and observed site.

        Factors play no part. Where the function uses observations further on, it uses the given ones;
        pass None in their place to simulate those steps too.

        Examples
        --------
        >>> import fastelbo as fe
        >>> from fastelbo import distributions as dist
        >>> def counts(y):
        ...     fe.sample("y", dist.Poisson(fe.sample("rate", dist.Exponential(1))), obs=y)
        >>> Model(counts, [2, 0, 1]).prior_predictive(100, seed=0)["y"].shape
        (100, 3)
        """
        return predictive.simulate_sites(self._sites, {}, check_draw_count(n), make_generator(seed))

    def posterior_predictive(
        self, draws: Mapping[str, ArrayLike], *, seed: Seed = None
    ) -> dict[str, np.ndarray]:
        """Simulate once for each draw of the latents: the observed sites, and any that `draws` lacks.

        `draws` holds constrained values by site name, as `Fit.sample` gives them. The result includes the
        deterministic sites. To predict new rows, call this on ``model.with_data(new_inputs, None)``.

        Examples
        --------
        >>> import fastelbo as fe
        >>> from fastelbo import distributions as dist
        >>> def line(x, y):
        ...     fe.sample("y", dist.Normal(fe.sample("slope", dist.Normal(0, 1)) * x, 1), obs=y)
        >>> Model(line, [1, 2, 3], None).posterior_predictive({"slope": [0.4, 0.5]}, seed=0)["y"].shape
        (2, 3)
        """
        self._check_fitted()
        given, shape = coordinates.read_site_values(self.sites, draws)
        return _reshape_draws(
            predictive.simulate_sites(self._sites, given, math.prod(shape), make_generator(seed)), shape
        )

    def log_likelihood(self, draws: Mapping[str, ArrayLike]) -> dict[str, NDArray[np.float64]]:
        """Give the log density of each observation at each draw, by observed site. Masked ones give 0.

        Discrete sites are summed out given the other observations, as leave-one-out comparisons need.

        Examples
        --------
        >>> import fastelbo as fe
        >>> from fastelbo import distributions as dist
        >>> def unit(y):
        ...     fe.sample("y", dist.Normal(fe.sample("mean", dist.Normal(0, 1)), 1), obs=y)
        >>> Model(unit, [0.0, 2.0]).log_likelihood({"mean": [0.0]})["y"].round(3)
        array([[-0.919, -2.919]])
        """
        self._check_fitted()
        return self._compute_log_likelihood(draws)

    def _compute_log_likelihood(self, draws: Mapping[str, ArrayLike]) -> dict[str, NDArray[np.float64]]:
        given, shape = self._read_continuous_values(draws)
        terms = {
            x.name: self._marginalisation.build_pointwise_log_prob(x)
            for x in self._sites
            if x.kind == "observed"
        }
        known = predictive.collect_latent_values(self._sites, given)
        return _reshape_draws(predictive.evaluate_log_likelihood(terms, known, math.prod(shape)), shape)

    def __repr__(self) -> str:
        name = getattr(self._function, "__name__", type(self._function).__name__)
        heading = f"Model {name}, with {self.dim:,} unconstrained dimension{'s' * (self.dim != 1)}"
        return f"{heading}\n{format_site_table(self._sites)}"


def _reshape_draws(values: Mapping[str, np.ndarray], shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    return {name: value.reshape(shape + value.shape[1:]) for name, value in values.items()}
