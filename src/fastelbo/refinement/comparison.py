"""Ranking models by their evidence."""

import html
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fastelbo._native.arguments import derive_seed_key
from fastelbo.approximations.gaussian import MeanField
from fastelbo.errors import ModelError
from fastelbo.estimators import Estimate
from fastelbo.fitting import Reason
from fastelbo.fitting.driver import optimise
from fastelbo.formatting import format_table, wrap_text
from fastelbo.model import Density, Model
from fastelbo.refinement.context import DEFAULT_MAX_TIME, ApproximationOrFit
from fastelbo.refinement.log_evidence import Evidence, evidence
from fastelbo.results import Fit
from fastelbo.seeds import Seed, make_generator

type Entry = Evidence | Fit | Density | tuple[Density, ApproximationOrFit]


class Rank(NamedTuple):
    """One model's evidence, Bayes factor against the best, and probability under a uniform prior."""

    evidence: Evidence
    log_bayes_factor: Estimate
    probability: float


class Comparison(Mapping[Any, Rank]):
    """Each model's `Rank` by name, best first. Printed, it is a table.

    Attributes
    ----------
    best
        The name of the model with the highest evidence.
    reliable : bool
        Whether every evidence is.

    Examples
    --------
    >>> import fastelbo as fe
    >>> narrow, wide = (fe.from_log_density(lambda z, k=k: -k * z @ z, dim=2) for k in (3.0, 1.0))
    >>> ranking = compare({"narrow": narrow, "wide": wide}, seed=0)
    >>> list(ranking), round(ranking["wide"].probability, 2)
    (['wide', 'narrow'], 0.75)
    """

    def __init__(self, results: Mapping[Any, Evidence]) -> None:
        names = sorted(results, key=lambda name: -results[name].log_evidence.value)
        self.best, self.reliable = names[0], all(result.reliable for result in results.values())
        top = results[self.best].log_evidence
        total = sum(math.exp(result.log_evidence.value - top.value) for result in results.values())
        self._ranks = {}
        for name in names:
            own = results[name].log_evidence
            error = 0 if name is self.best else math.hypot(own.stderr, top.stderr)
            factor = Estimate(own.value - top.value, error)
            self._ranks[name] = Rank(results[name], factor, math.exp(factor.value) / total)

    def __getitem__(self, name: Any) -> Rank:
        return self._ranks[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._ranks)

    def __len__(self) -> int:
        return len(self._ranks)

    def __repr__(self) -> str:
        rows = [["", "log evidence", "log Bayes factor", "standard error", "probability", "reliable"]]
        notes = []
        for name, (result, factor, probability) in self.items():
            label = str(name) if str(name).isprintable() else repr(name)
            numbers = result.log_evidence.value, factor.value, factor.stderr, probability
            rows.append([label, *(f"{x:z.3f}" for x in numbers), "yes" if result.reliable else "NO"])
            if not result.reliable:
                notes.append(wrap_text(f"{label}: {result.message}"))
        return "\n\n".join([format_table(rows), *notes])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def compare(
    models: Mapping[Any, Entry] | Sequence[Entry],
    *,
    seed: Seed = None,
    threads: int | None = None,
    max_time: float | None = DEFAULT_MAX_TIME,
) -> Comparison:
    """Rank models of the same observations by their evidence.

    Parameters
    ----------
    models : dict or list
        Each is an `Evidence`, a `Fit`, a pair (model, q), or a model, which is fitted first. Those in a
        list are named by their positions.
    seed, threads, max_time
        As for `evidence`. The time is for each model.

    Returns
    -------
    Comparison

    Raises
    ------
    ModelError
        If a model has an improper prior or drops constants, or two observe different numbers of values.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> def coin(strength):
    ...     fe.sample("heads", dist.Binomial(100, fe.sample("p", dist.Beta(strength, strength))), obs=80)
    >>> compare({"fair": fe.Model(coin, 500.0), "unknown": fe.Model(coin, 1.0)}, seed=0).best
    'unknown'
    """
    if not isinstance(models, Mapping | list | tuple):
        raise TypeError(f"models must be a dict or a list, not a {type(models).__name__}")
    entries = dict(models if isinstance(models, Mapping) else enumerate(models))
    if not entries:
        raise ValueError("models is empty")
    for name, entry in entries.items():
        _check_entry(name, entry)
    _check_observations({name: _get_entry_model(entry) for name, entry in entries.items()})
    rng, results = make_generator(seed), {}
    for name, entry in entries.items():
        if isinstance(entry, Density) and entry.dim == 0:
            entry = entry, MeanField([], [])
        elif isinstance(entry, Density):
            outcome = optimise(entry, seed=rng, threads=threads, max_time=max_time)
            if outcome.reason is Reason.INTERRUPTED:  # `optimise` returns its best q on Ctrl-C
                raise KeyboardInterrupt
            model = entry.with_own_params(outcome.params) if isinstance(entry, Model) else entry
            entry = Fit(model, outcome, derive_seed_key(rng), threads)
        if isinstance(entry, Fit):
            entry = entry.model, entry
        if isinstance(entry, tuple):
            entry = evidence(*entry, seed=rng, threads=threads, max_time=max_time)
        results[name] = entry
    return Comparison(results)


def _get_entry_model(entry: Any) -> Any:
    is_pair = isinstance(entry, tuple) and len(entry) == 2
    return entry.model if isinstance(entry, Fit) else entry[0] if is_pair else entry


def _check_observations(models: Mapping[Any, Any]) -> None:
    """Rows with a missing covariate are often dropped from one model alone, which then wins by far."""
    counts = {}
    for name, model in models.items():
        if isinstance(model, Model) and all(site.kind != "factor" for site in model.sites.values()):
            sizes = [site.unmasked_size for site in model.sites.values() if site.kind == "observed"]
            if None not in sizes:
                counts[name] = sum(filter(None, sizes))
    if len(set(counts.values())) > 1:
        raise ModelError(
            f"the models observe different numbers of values, {counts}, so their evidences cannot be "
            "compared. Fit them to the same rows. If the data are the same, pass the results of fe.evidence"
        )


def _check_entry(name: Any, entry: Any) -> None:
    """Raise unless `entry` has an evidence that can be compared."""
    if isinstance(entry, Evidence):
        improper = entry.improper_sites
    else:
        model = _get_entry_model(entry)
        if not isinstance(model, Density):
            raise TypeError(
                f"model {name!r} must be an Evidence, a Fit, a model or a pair (model, q), "
                f"not a {type(entry).__name__}"
            )
        if model.up_to_constant:
            raise ModelError(f"model {name!r} drops constant terms, so it has no evidence to compare")
        improper = model._improper_sites
    if improper:
        raise ModelError(
            f"model {name!r} has no evidence to compare, as the prior of {improper[0]!r} is improper. "
            "Give it a proper one"
        )
