"""The density of a list of traced sites: its graph, its kernels, and the same in NumPy."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
lazy from scipy.sparse import csr_array

from fastelbo._native.target import Target
from fastelbo.errors import LimitError, ModelError
from fastelbo.graph.flat_layout import split_vectors
from fastelbo.graph.node import Node, constant
from fastelbo.graph.ops.reductions import sum_all
from fastelbo.graph.streams import find_streams
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model import diagnosis, discontinuities
from fastelbo.model.density import Array, Density, is_invalid_result
from fastelbo.model.discrete import DiscreteMarginalisation
from fastelbo.model.evaluation import InterpretedDensity
from fastelbo.model.hessian import GraphHessian
from fastelbo.model.prior_draws import FALLBACK_SD, draw_prior_points
from fastelbo.model.saturation import saturate_graph
from fastelbo.model.sites import Site
from fastelbo.model.streamed import StreamedDensity
lazy from fastelbo import compiler
lazy from fastelbo.model.interactions import compute_interactions


class TracedDensity(Density):
    """The sum of the sites' terms, with discrete latents summed out.

    `latents`, `graph`, `summed_sites` and `interactions` are internal: they expose the graph to the library's
    other packages.
    """

    def __init__(self, sites: Iterable[Site]) -> None:
        self._sites = list(sites)
        self.latents = [x for site in self._sites if (x := site.unconstrained) is not None and x.size]
        super().__init__(sum(x.size for x in self.latents))
        diagnosis.check_inputs(self._sites)
        self._has_streams = bool(find_streams(term for site in self._sites for term in site.terms))
        if not self._has_streams:
            diagnosis.check_data(self._sites, self.latents)

    @property
    def site_shapes(self) -> dict[str, tuple[int, ...]]:
        return {site.name: site.unconstrained.shape for site in self._sites if site.unconstrained}

    @property
    def site_dims(self) -> dict[str, tuple[str | None, ...]]:
        return {site.name: site.dims for site in self._sites}

    @cached_property
    def graph(self) -> Node:
        """Internal: the log density, as a scalar node of `latents`."""
        return sum((sum_all(term) for site in self.summed_sites for term in site.terms), constant(0.0))

    @cached_property
    def _marginalisation(self) -> DiscreteMarginalisation:
        for site in self._sites:
            if site.density_error:
                raise ModelError(f"{site.density_error}. As it is, the model can only be simulated")
        return DiscreteMarginalisation(self._sites)

    @property
    def summed_sites(self) -> list[Site]:
        """Internal: the sites, with the terms that add up to `graph` once discrete ones are summed out."""
        return self._marginalisation.sites

    @cached_property
    def _streamed(self) -> StreamedDensity:
        """It is made on first use, since a model that only simulates may have a latent for each row."""
        return StreamedDensity(self.summed_sites, self.latents, self.graph)

    @cached_property
    def _improper_sites(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(x.name for x in self._sites if x.kind == "latent" and not x.is_proper)

    @cached_property
    def _jump_sites(self) -> tuple[str, ...]:  # type: ignore[override]
        if not (candidates := discontinuities.list_jump_candidates(self._sites)):
            return ()
        try:
            target = self._target(True, False)
        except ModelError, LimitError:  # only a guide can draw its discrete sites, so nothing can be probed
            return ()
        options, rng = discontinuities.OPTIONS, np.random.default_rng(0)
        count = np.clip(
            options.max_point_elements // (options.interval_count * self.dim), 2, options.segment_count
        )
        # A vague prior seldom reaches the region of the data, so half of the segments lie near the origin.
        z = FALLBACK_SD * rng.standard_normal((2 * count, self.dim))
        z[:count] = draw_prior_points(self._sites, int(count), rng)
        indices, names = split_vectors(np.arange(self.dim), self.site_shapes), []
        for site in candidates:
            offsets, columns = np.zeros((count, self.dim)), indices[site.name].ravel()
            offsets[:, columns] = (z[1::2] - z[::2])[:, columns]
            if discontinuities.has_jump(target, z[::2] - offsets / 2, 2 * offsets, options.traced_tolerances):
                names.append(site.name)
        return tuple(names)

    def find_interactions(self) -> csr_array:
        if self._has_streams:
            return self._streamed.find_interactions()
        return compute_interactions(self.latents, self.graph)

    def source(self, *, gradient: bool = True, single: bool = False) -> str:
        """Give the text of the kernel for blocks of draws, or for a `single` point.

        Examples
        --------
        >>> import fastelbo as fe
        >>> "def " in fe.from_log_density(lambda z: -0.5 * z @ z, dim=2).source()
        True
        """
        return compiler.generate_kernel_source(
            self.latents, self.graph, gradient=gradient, single=single
        ).source

    def _build_target(self, gradient: bool, single: bool) -> Target:
        if self._has_streams:
            return self._streamed.target
        program = compiler.compile_program(self.latents, self.graph, gradient=gradient, single=single)
        if gradient and not single:
            self._operation_count = program.operation_count
        return program.target

    @property
    def _gradient_cost(self) -> int:
        if self._has_streams:
            return sum(node.size for node in sort_topologically([self.graph]))
        self._target(True, False)
        return self._operation_count // 4 + 1

    @cached_property
    def _interpreted(self) -> InterpretedDensity:
        return InterpretedDensity(self.latents, self.graph)

    @cached_property
    def _saturated(self) -> InterpretedDensity:
        return InterpretedDensity(self.latents, *saturate_graph([self.graph]))

    def _evaluate_in_numpy(self, z: Array, gradient: bool) -> tuple[Array, Array | None]:
        return (
            self._streamed.evaluate_in_numpy(z, gradient)
            if self._has_streams
            else self._interpreted(z, gradient)
        )

    def _recover_from_overflow(
        self, z: Array, values: Array, gradients: Array | None, rows: np.ndarray
    ) -> None:
        # The optimised graph overflows at smaller magnitudes than the original graph.
        values[rows], new_gradients = self._evaluate_in_numpy(z[rows], gradients is not None)
        if gradients is not None:
            gradients[rows] = new_gradients
        rows = rows[is_invalid_result(values[rows], new_gradients)]
        if self._has_streams or not rows.size:
            return
        saturated_values, new_gradients = self._saturated(z[rows], gradients is not None)
        is_recovered = ~is_invalid_result(saturated_values, new_gradients)
        # A value that saturation leaves unchanged does not depend on what overflowed, nor does its gradient.
        is_unchanged = np.isclose(saturated_values, values[rows], rtol=1e-12, atol=1e-12)
        values[rows[is_recovered & ~is_unchanged]] = -np.inf
        if gradients is not None and new_gradients is not None:
            gradients[rows[is_recovered]] = new_gradients[is_recovered]

    @cached_property
    def _hessian(self) -> GraphHessian:
        return GraphHessian(self.latents, self.graph)

    def _multiply_hessian(
        self, z: Array, v: Array, *, threads: int | None = None, single: bool = False
    ) -> Array:
        if self._has_streams:
            return self._streamed.multiply_hessian(z, v, threads)
        return self._hessian.multiply(z, v, threads, single)

    def _recover_hessian_product(self, z: Array, v: Array) -> Array:
        if self._has_streams:
            return super()._recover_hessian_product(z, v)
        products = self._hessian.multiply_in_numpy(z, v)
        if (is_nan := np.isnan(products).any(axis=1)).any():
            saturated = GraphHessian(self.latents, *saturate_graph([self.graph]))
            products[is_nan] = saturated.multiply_in_numpy(z[is_nan], v[is_nan])
        return products

    def _explain_non_finite(self, z: Array) -> str:
        if self._has_streams:
            return self._streamed.explain_non_finite(z)
        return diagnosis.explain_non_finite(self.summed_sites, self.latents, z)
