"""The public class for a user-written approximation."""

import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.arguments import check_draw_count
from fastelbo._native.elbo import DEFAULT_GRADIENT_DRAWS, DEFAULT_VALUE_DRAWS, is_stl_estimator
from fastelbo._native.estimate import Estimate
from fastelbo._native.family_kernels import check_sample_size
from fastelbo._native.guided import GuideBase
from fastelbo.approximations.base import Approximation, ArraysByName, count_graph_elements
from fastelbo.approximations.gaussian import MeanField
from fastelbo.approximations.guides import bounds
from fastelbo.approximations.guides.kernels import DrawRequest, GuideKernels, estimate_mean
from fastelbo.approximations.guides.objective import ElboGraph, compute_guide_signature, trace_elbo_graph
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape
from fastelbo.model import Density, Model
from fastelbo.model.capture.outlines import GraphSignature
from fastelbo.model.learning import check_param, read_params
from fastelbo.model.predictive import check_result_size
from fastelbo.seeds import Seed

_MOMENT_DRAWS = 64
_POINT_MASS_SD = 0.1  # stands in for the SD of a coordinate in which the guide does not vary


class Guide(GuideBase, Approximation):
    """An approximation q that is written as a function, with `sample` for each latent and `param`.

    The function gets the model's arguments, so q can depend on the data. It is traced once for each
    model, and compiled with it into one kernel. A guide is immutable.

    Parameters
    ----------
    f : callable
    params : dict, optional
        Values in place of the initial ones, for some or all params of the guide and of the model.

    Attributes
    ----------
    params : mapping
        The values that were given. `complete` adds the rest.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> def unit(y):
    ...     fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(0, 1)), 1), obs=y)
    >>> def shrink(y):
    ...     fe.sample("z", dist.Normal(fe.param("weight", 0.0) * y, 0.5**0.5))
    >>> estimate, gradient = fe.elbo_and_grad(fe.Model(unit, 2.0), Guide(shrink), seed=0)
    >>> gradient["weight"].round(6)
    np.float64(4.0)
    """

    def __init__(self, f: Callable[..., Any], params: Mapping[str, ArrayLike] | None = None) -> None:
        if not callable(f):
            raise TypeError(f"the first argument must be the guide function, not {type(f).__name__}")
        self._function = f
        self._params = read_params({} if params is None else params)
        self._captured: dict[Any, Any] = {}
        self._traced: weakref.WeakKeyDictionary[Model, dict[Any, GuideKernels]] = weakref.WeakKeyDictionary()
        self._signatures: weakref.WeakKeyDictionary[Model, GraphSignature] = weakref.WeakKeyDictionary()
        self._points: weakref.WeakKeyDictionary[GuideKernels, np.ndarray] = weakref.WeakKeyDictionary()

    @property
    def params(self) -> Mapping[str, np.ndarray]:
        return frozendict(self._params)

    def with_params(self, params: Mapping[str, ArrayLike]) -> Guide:
        """Make the same guide with other values for some or all params. It needs no compiling.

        Examples
        --------
        >>> dict(Guide(lambda: None, {"a": 1.0, "b": 2.0}).with_params({"b": 3.0}).params)
        {'a': array(1.), 'b': array(3.)}
        """
        guide = Guide(self._function)
        guide._params = self._params | read_params(params)
        guide._captured, guide._traced, guide._signatures = self._captured, self._traced, self._signatures
        return guide

    def complete(self, model: Model) -> Guide:
        """Make the same guide with every param, its own and the model's, in `params`.

        Examples
        --------
        >>> import fastelbo as fe
        >>> from fastelbo import distributions as dist
        >>> model = fe.Model(lambda: fe.sample("z", dist.Normal(0, 1)))
        >>> dict(Guide(lambda: fe.sample("z", dist.Normal(fe.param("loc", 2.0), 1))).complete(model).params)
        {'loc': array(2.)}
        """
        kernels, point = self._get_kernels_and_point(model)
        return self.with_params(kernels.unpack_params(point))

    def noise_size(self, model: Density) -> int:
        """Give the number of standard normals in one draw, which is the width of a `noise` argument.

        Examples
        --------
        >>> import fastelbo as fe
        >>> from fastelbo import distributions as dist
        >>> def prior():
        ...     fe.sample("z", dist.Normal(np.zeros(3), 1))
        >>> Guide(prior).noise_size(fe.Model(prior))
        3
        """
        return self._get_kernels_and_point(model)[0].objective.noise_dim

    def sample(self, model: Model, n: int = 1000, *, seed: Seed = None) -> dict[str, np.ndarray]:
        """Draw for a model's data, and give latent and deterministic sites as arrays of shape (n, ...).

        The guide's own deterministic sites are included. For new rows, pass ``model.with_data(...)``.

        Examples
        --------
        >>> import fastelbo as fe
        >>> from fastelbo import distributions as dist
        >>> model = fe.Model(lambda x: fe.sample("z", dist.Normal(np.zeros(len(x)), 1)), [1.0, 2.0])
        >>> Guide(lambda x: fe.sample("z", dist.Normal(x, 1e-9))).sample(model, 1, seed=0)["z"].round(3)
        array([[1., 2.]])
        """
        return self._sample_sites(model, check_draw_count(n), seed, None)

    def _bind_model(self, model: Density) -> Model:
        return _check_model(model).with_own_params(self._params)

    def _get_params(self, model: Density) -> ArraysByName:
        return dict(self._params)

    def _get_noise_dim(self, model: Density) -> int:
        return self.noise_size(model)

    def _get_site_shapes(self, model: Density) -> tuple[dict[str, Shape], Container[str]]:
        objective = self._get_kernels_and_point(model)[0].objective
        latents = [name for name, site in objective.guide_sites.items() if site.kind == "latent"]
        return {name: node.shape for name, node in objective.outputs.items()}, latents

    def _sample_sites(
        self,
        model: Density,
        draw_count: int,
        seed: Seed,
        threads: int | None,
        names: Sequence[str] | None = None,
    ) -> ArraysByName:
        kernels, point = self._get_kernels_and_point(model)
        draws = DrawRequest(kernels.objective.noise_dim, draw_count, seed, None, draw_count)
        outputs = kernels.objective.outputs
        nodes = outputs if names is None else {name: outputs[name] for name in names}
        check_result_size(draw_count, list(nodes.values()))
        check_sample_size(draw_count, kernels.objective.noise_dim)
        values = kernels.evaluate_sites(list(nodes.values()), point, draws.get_noise(0, draw_count), seed)
        return dict(zip(nodes, values, strict=True))

    def _compute_log_weights(
        self, model: Density, draw_count: int, seed: Seed, threads: int | None
    ) -> np.ndarray:
        kernels, point = self._get_kernels_and_point(model)
        draws = DrawRequest(kernels.objective.noise_dim, draw_count, seed, None, draw_count)
        return kernels.evaluate_draws(point, draws, False, threads)[0]

    def _estimate_elbo(self, model: Density, draw_count: int, seed: Seed, threads: int | None) -> Estimate:
        return estimate_mean(self._compute_log_weights(model, draw_count, seed, threads))

    def _estimate_draw_cost(self, model: Density) -> int:
        return max(count_graph_elements([self._get_kernels_and_point(model)[0].objective.value]) // 4, 1)

    def _to_gaussian(self, model: Density, seed: Seed) -> MeanField:
        z = model.unconstrain(self._sample_sites(model, _MOMENT_DRAWS, seed, None, list(model.site_shapes)))
        sd = z.std(axis=0)
        return MeanField(z.mean(axis=0), np.where(sd > 0, sd, _POINT_MASS_SD))

    def _to_arrays(self) -> ArraysByName:
        return {}

    def _trace(self, model: Model, *, free: bool, sticking: bool) -> ElboGraph:
        """Trace the guide with the model. Fits and estimates trace separately, so every trace must agree."""
        arguments = model, self._function, self._captured, self._params
        if model not in self._signatures:
            self._signatures[model] = compute_guide_signature(*arguments)
        objective = trace_elbo_graph(*arguments, free=free, sticking=sticking)
        later = compute_guide_signature(*arguments)
        try:
            self._signatures[model].check_same(later)
        except ModelError:
            raise ModelError(
                "the guide computed something else when it ran again. It reads something that changes, such "
                "as a random generator or a file. Pass those data as arguments"
            ) from None
        return objective

    def _get_kernels_and_point(
        self, model: Density, sticking: bool = True
    ) -> tuple[GuideKernels, np.ndarray]:
        """Give the kernels for a model, and the params as a flat vector."""
        model = _check_model(model)
        traced = self._traced.setdefault(model, {})
        key = sticking, *self._params  # a trace holds the initial values of only the other params
        if key not in traced:
            traced[key] = GuideKernels(self._trace(model, free=False, sticking=sticking))
        kernels = traced[key]
        if kernels not in self._points:
            params = kernels.objective.params
            for name, value in self._params.items():
                if name not in params:
                    raise ModelError(f"no param is named {name!r}; the params are {list(params)}")
                check_param(params[name], value)
            self._points[kernels] = kernels.pack_params(self._params)
        return kernels, self._points[kernels]

    def _estimate(
        self,
        model: Density,
        gradient: bool,
        draws: int | None,
        seed: Seed,
        noise: ArrayLike | None,
        threads: int | None,
        estimator: str | None,
    ) -> tuple[Estimate, dict[str, np.ndarray] | None]:
        kernels, point = self._get_kernels_and_point(model, is_stl_estimator(estimator))
        default = DEFAULT_GRADIENT_DRAWS if gradient else DEFAULT_VALUE_DRAWS
        request = DrawRequest(kernels.objective.noise_dim, draws, seed, noise, default)
        values, mean_gradient = kernels.evaluate_draws(point, request, gradient, threads)
        kernels.check_finite(point, request, values, mean_gradient)
        return estimate_mean(values), None if mean_gradient is None else kernels.unpack_params(mean_gradient)

    def _estimate_bound(
        self,
        model: Density,
        k: int,
        alpha: float,
        gradient: bool,
        arguments: tuple[int | None, Seed, ArrayLike | None],
        threads: int | None,
    ) -> tuple[Estimate, dict[str, np.ndarray] | None]:
        if k == 1 or alpha == 1:
            return self._estimate(model, gradient, *arguments, threads, None)
        kernels, point = self._get_kernels_and_point(model, sticking=False)
        draws = DrawRequest(kernels.objective.noise_dim, *arguments, k)
        return bounds.estimate_grouped_bound(
            kernels, point, bounds.compile_weighted_objective(kernels, threads), k, alpha, gradient, draws
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Guide, (self._function, self._params), {"_captured": self._captured}

    def __repr__(self) -> str:
        name = getattr(self._function, "__name__", type(self._function).__name__)
        return f"Guide({name}, params={list(self._params)})"


def _check_model(model: Density) -> Model:
    if not isinstance(model, Model):
        raise TypeError(f"a Guide needs a model that comes from Model, not a {type(model).__name__}")
    return model
