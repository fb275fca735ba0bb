"""A full-batch fit of a Gaussian q to one density."""

import numpy as np

from fastelbo.approximations.gaussian import Family, FullRank
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.family_selection import select_parameterisation
from fastelbo.fitting.full_batch.parameterisations.base import Iterate
from fastelbo.fitting.full_batch.parameterisations.sparse import RankLimitExceeded
from fastelbo.fitting.full_batch.renyi import Bound, maximise_renyi_bound
from fastelbo.fitting.initialisation import initial_point
from fastelbo.fitting.initialisation.gaussian_multistart import GaussianMultistart, Start
from fastelbo.fitting.initialisation.initial_point import Init, InitialPoint
from fastelbo.fitting.propriety import check_propriety


class GaussianFit:
    """Selects the family on construction. `get_best_q` works however the other methods end."""

    def __init__(
        self, evaluator: DensityEvaluator, rng: np.random.Generator, family: str, rank: int | None = None
    ) -> None:
        self.evaluator, self.rng = evaluator, rng
        self.parameterisation = select_parameterisation(family, rank, evaluator, rng)
        self._start: InitialPoint | None = None
        self._initial_q: Family | None = None  # the start, if it is in the selected family
        self.other_modes: tuple[Family, ...] = ()  # from the last search

    def maximise_elbo(self, init: Init, start_count: int | None, start: InitialPoint | None = None) -> str:
        """Fit from `start_count` starts, or search for other optima if it is None. Return the message.

        `start` replaces the initial point that `init` would give.
        """
        model, self.evaluator.best = self.evaluator.model, None
        self._set_initial_q(init)
        loc, sd = self._start = start or initial_point.make_initial_point(model, init, self.rng)
        if (finite_loc := initial_point.find_finite_location(self.evaluator, init, loc, self.rng)) is None:
            raise initial_point.make_nowhere_finite_error(model, loc)
        self._start = finite_loc, sd
        try:
            search = self._run_starts(init, Start(finite_loc, sd), start_count)
        except RankLimitExceeded:
            self.parameterisation = select_parameterisation("fullrank", None, self.evaluator, self.rng)
            search = self._run_starts(init, Start(finite_loc, sd), start_count)
        self.other_modes = search.list_other_modes()
        if search.best.failure:
            raise search.best.failure
        return _describe_search(search)

    def _set_initial_q(self, init: Init) -> None:
        self._initial_q = None
        if isinstance(init, Family) and init.dim == self.parameterisation.dim:
            self._initial_q = None if self.parameterisation.extract_scale(init) is None else init

    def _run_starts(self, init: Init, origin: Start, start_count: int | None) -> GaussianMultistart:
        scale = self.parameterisation.extract_scale(init) if isinstance(init, Family) else None
        search = GaussianMultistart(self.parameterisation, origin, scale)
        if start_count is None:
            search.run_search()
        else:
            search.run_fixed_starts(start_count)
        return search

    def maximise_bound(self, q: Family, bound: Bound) -> str:
        """Maximise a Rényi bound from `q`, and return the message."""
        self._start, self.evaluator.best = (q.mean, q.sd), None
        if isinstance(q, FullRank) and self.parameterisation.name == "sparse":  # a resumed dense fallback
            self.parameterisation = select_parameterisation("fullrank", None, self.evaluator, self.rng)
        self._set_initial_q(q)
        tolerance = maximise_renyi_bound(self.parameterisation, self._to_iterate(q), bound)
        return f"q maximises the {bound}, not the ELBO. {_describe_tolerance(tolerance)}"

    def check_propriety(self, q: Family) -> None:
        """Stop if the posterior is improper along a ridge through `q`."""
        point, trace_rows = self._to_iterate(q), self.evaluator.context.trace_rows
        self.evaluator.best = (
            self.parameterisation,
            point._replace(value=trace_rows[-1][2] if trace_rows else np.nan),
        )
        check_propriety(self.parameterisation, point)

    def _to_iterate(self, q: Family) -> Iterate:
        scale = self.parameterisation.extract_scale(q)
        scale = self.parameterisation.make_diagonal_scale(q.sd) if scale is None else scale
        return Iterate(q.mean, scale, np.nan, np.empty(0), np.empty(0))

    def get_best_q(self, default: InitialPoint | None = None) -> Family:
        """Return the best q in the selected family, even if only a warm start has run, or nothing."""
        parameterisation = self.parameterisation
        if self.evaluator.best is None:
            if self._initial_q is not None:
                return self._initial_q
            start = self._start or default
            assert start is not None
            loc, sd = start
        else:
            owner, (loc, sd, *_) = self.evaluator.best
            if owner.name == parameterisation.name:
                return parameterisation.to_family(loc, sd)
        return parameterisation.to_family(loc, parameterisation.make_diagonal_scale(sd))


def _describe_tolerance(tolerance: float) -> str:
    return f"New draws put the remaining gain below {tolerance:.2g} nats."


def _describe_search(search: GaussianMultistart) -> str:
    message = _describe_tolerance(search.best.tolerance)
    agreement_count, start_count = search.agreement_count, len(search.results)
    if start_count == 1:
        return message
    if agreement_count == start_count:
        return f"{message} All {start_count} starts reached the same ELBO."
    return (
        f"{message} The ELBO has several local optima: "
        f"{agreement_count} of {start_count} starts reached this one."
    )
