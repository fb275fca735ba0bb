"""The multi-start loop: propose starts, fit each briefly, score and deduplicate them, and finish the best."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fastelbo.optimisers.context import OptimisationStopped, suppress_divergence


@dataclass(frozen=True)
class MultistartOptions:
    duplicate_distance_sds: float = 1.0  # a brief fit this close to the leader is dropped without a score
    distinct_distance_sds: float = 3.0  # from every finished candidate, for another one to be finished
    max_deficit_nats: float = 3.0  # behind the leader; a full fit may still make up this much


OPTIONS = MultistartOptions()


@dataclass(frozen=True)
class Proposal[Start]:
    """A start, which is kept if its brief fit scores `min_gain` nats above the leader.

    With a `min_gain` of -inf, it is finished at once. A speculative start counts only if it converges.
    """

    start: Start
    min_gain: float = -math.inf
    is_speculative: bool = False


@dataclass(eq=False)
class Candidate[Brief]:
    """The result of a brief fit. `score` is set when a comparison first needs it."""

    brief: Brief
    is_speculative: bool = False
    score: float | None = None


class Multistart[Start, Brief](ABC):
    """A subclass defines the fits and keeps their results. Proposers may read `leader` and `latest`."""

    def __init__(self, first: Brief) -> None:
        self.first = self.leader = Candidate(first)
        self.latest: Candidate[Brief] | None = None  # from the last proposal, unless its fit failed
        self._pending: list[Candidate[Brief]] = [self.first]
        self._finished: list[Candidate[Brief]] = []

    @abstractmethod
    def fit_briefly(self, proposal: Proposal[Start]) -> Brief | None:
        """Optimise far enough to identify the start's basin, or return None if it is unusable."""

    @abstractmethod
    def compute_score(self, brief: Brief) -> float:
        """Evaluate the objective on draws that all candidates share and none was fitted to."""

    @abstractmethod
    def finish(self, candidate: Candidate[Brief]) -> bool:
        """Optimise to convergence and record the result. Return False if it was discarded."""

    def measure_distance(self, brief: Brief, other: Brief) -> float:
        """Return the distance between two brief fits, in SDs of the first."""
        return math.inf

    def set_leader(self, candidate: Candidate[Brief]) -> None:
        self.leader = candidate

    def get_score(self, candidate: Candidate[Brief]) -> float:
        if candidate.score is None:
            score = self.compute_score(candidate.brief)
            candidate.score = -math.inf if math.isnan(score) else score
        return candidate.score

    def run(self, proposers: Iterable[Callable[[], Iterable[Proposal[Start]]]]) -> None:
        """Run the proposers in order, and then finish the candidates that may be the best."""
        for propose in proposers:
            for proposal in propose():
                self.latest = None
                with suppress_divergence():
                    self._add(proposal)
        pending, self._pending = self._pending, []
        if len(pending) > 1:
            pending.sort(key=lambda candidate: (candidate is not self.leader, -self.get_score(candidate)))
        for candidate in pending:
            if not self._finished or self._is_competitive(candidate):
                self._finish_candidate(candidate)

    def _add(self, proposal: Proposal[Start]) -> None:
        if (brief := self.fit_briefly(proposal)) is None:
            return
        candidate = self.latest = Candidate(brief, proposal.is_speculative)
        if proposal.min_gain == -math.inf:
            self._finish_candidate(candidate)
        elif self.measure_distance(self.leader.brief, brief) >= OPTIONS.duplicate_distance_sds:
            gain = self.get_score(candidate) - self.get_score(self.leader)
            if gain > proposal.min_gain:
                self._pending.append(candidate)
            if gain > max(proposal.min_gain, 0):
                self.set_leader(candidate)

    def _is_competitive(self, candidate: Candidate[Brief]) -> bool:
        distances = (self.measure_distance(candidate.brief, other.brief) for other in self._finished)
        return (
            min(distances) > OPTIONS.distinct_distance_sds
            and self.get_score(candidate) >= self.get_score(self._finished[0]) - OPTIONS.max_deficit_nats
        )

    def _finish_candidate(self, candidate: Candidate[Brief]) -> None:
        try:
            if self.finish(candidate):
                self._finished.append(candidate)
        except OptimisationStopped as stop:
            # Divergence from the main start describes the model. From any other, it describes the start.
            if stop.reason.is_external or not (self._finished or candidate.is_speculative):
                raise
