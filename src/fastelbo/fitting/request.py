"""The arguments of a fit, validated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fastelbo._native.arguments import check_positive_integer
from fastelbo._native.density import check_model
from fastelbo._native.pool import check_thread_limit
from fastelbo.approximations.flow import Flow
from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.guides import Guide
from fastelbo.errors import LimitError
from fastelbo.fitting.family_selection import FAMILIES
from fastelbo.fitting.full_batch.renyi import Bound, read_bound
from fastelbo.fitting.initialisation.initial_point import Init
from fastelbo.model import Density, Model

_MAX_STARTS = 10_000


@dataclass(frozen=True)
class FitRequest:
    """Initial params are those of `model` and `guide`. A `start_count` of None asks for the search."""

    model: Density
    guide: Guide | None
    family: str
    rank: int | None
    bound: Bound | None
    batch_size: int | None
    init: Init
    start_count: int | None
    threads: int | None
    is_q_only: bool = False  # whether to hold the params fixed and to ignore any `subsample_size`
    is_corrected: bool = False  # whether the caller corrects an inaccurate q


def read_request(
    model: Density,
    family: str,
    guide: Guide | Callable[..., Any] | None,
    batch_size: int | None,
    rank: int | None,
    k: int,
    alpha: float,
    threads: int | None,
    init: Any,
    starts: int | None,
) -> FitRequest:
    """Validate the arguments of `fit`, other than its budgets and its seed."""
    check_model(model)
    check_thread_limit(threads)
    if not isinstance(family, str) or family not in FAMILIES:
        raise ValueError(f"family must be one of {', '.join(map(repr, FAMILIES))}, not {family!r}")
    if rank is not None and family != "lowrank":
        raise ValueError("rank applies only to family='lowrank'")
    rank, batch_size, starts = (
        None if value is None else check_positive_integer(value, name)
        for name, value in [("rank", rank), ("batch_size", batch_size), ("starts", starts)]
    )
    if starts is not None and starts > _MAX_STARTS:
        raise LimitError(
            f"starts is limited to {_MAX_STARTS:,}, as each is a whole fit. Use fewer, or init=."
        )
    if isinstance(init, Flow):
        init = init.gaussian
    start_count = starts or (None if init is None else 1)
    if not isinstance(model, Model):
        if guide is not None or batch_size is not None:
            raise TypeError(f"a guide or minibatches need a traced model, and not {type(model).__name__}")
    elif guide is not None:
        guide, init = _read_guide(guide, family, init), None
    elif model.params and not model.dim:
        if not (init is None or isinstance(init, Mapping | Family)):
            raise TypeError(f"init must be a dict of params or an earlier fit, not {type(init).__name__}")
        model, init = model.with_params(init) if isinstance(init, Mapping) else model, None
    elif not model.dim and not any(site.kind == "discrete" for site in model.sites.values()):
        raise ValueError("the model has no latent sites, so there is nothing to fit")
    return FitRequest(
        model, guide, family, rank, read_bound(k, alpha), batch_size, init, start_count, threads
    )


def _read_guide(guide: Any, family: str, init: Any) -> Guide:
    if family != "auto":
        raise ValueError("a guide takes the place of a family: pass one or the other")
    if not (isinstance(guide, Guide) or callable(guide)):
        raise TypeError(f"guide must be a Guide or a function, not a {type(guide).__name__}")
    if not (init is None or isinstance(init, Guide | Mapping)):
        raise TypeError("with a guide, init must be a dict of params, a Guide or an earlier fit of it")
    guide = guide if isinstance(guide, Guide) else Guide(guide)
    return guide if init is None else guide.with_params(init.params if isinstance(init, Guide) else init)
