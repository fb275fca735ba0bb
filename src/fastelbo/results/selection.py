"""Which sites a summary or a plot shows."""

import itertools
import math
from collections.abc import Container, Iterable, Mapping

# Summarising a deterministic site with one element per data row can take longer than the fit.
_MAX_DERIVED_ELEMENTS = 200_000


def select_sites(
    shapes: Mapping[str, tuple[int, ...]], latents: Container[str], sites: str | Iterable[str] | None
) -> tuple[dict[str, tuple[int, ...]], str]:
    """Return the `shapes` of the sites that a summary shows, and a note that lists omitted ones."""
    note = ""
    if sites is None:
        omitted = _find_oversized_sites(shapes, latents)
        names = [name for name in shapes if name not in omitted]
        if omitted:
            note = f"Left out for size: {', '.join(map(repr, omitted))}. Name a site in summary() to see it."
    else:
        names = [sites] if isinstance(sites, str) else list(sites)
        if unknown := [name for name in names if name not in shapes]:
            raise ValueError(f"{unknown[0]!r} is not a latent or deterministic site of this model")
    return {name: shapes[name] for name in names}, note


def _find_oversized_sites(shapes: Mapping[str, tuple[int, ...]], latents: Container[str]) -> list[str]:
    """Return the deterministic sites that exceed the element budget, filled smallest first."""
    derived = sorted((math.prod(shape), name) for name, shape in shapes.items() if name not in latents)
    totals = itertools.accumulate(size for size, _ in derived)
    return [name for (_, name), total in zip(derived, totals, strict=True) if total > _MAX_DERIVED_ELEMENTS]
