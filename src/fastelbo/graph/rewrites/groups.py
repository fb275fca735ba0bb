"""NumPy routines that find groups of equal rows in data, and summarise each group."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

# Beyond this many elements, a rewrite's work arrays may be only so many times the size of its operands.
_MIN_ELEMENT_LIMIT, _MAX_GROWTH_FACTOR = 2**22, 8


def is_within_size_limit(element_count: int, operand_size: int) -> bool:
    """Whether a rewrite may allocate `element_count` elements, as for a broadcast or a matrix product."""
    return element_count <= max(_MIN_ELEMENT_LIMIT, _MAX_GROWTH_FACTOR * operand_size)


@dataclass(frozen=True)
class RowGroups:
    """The `first` row of each group, and the `group_index` of each row."""

    first: np.ndarray
    group_index: np.ndarray

    def __len__(self) -> int:
        return len(self.first)

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.group_index)

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Return each group's mean row. That of equal rows is exact."""
        sizes, ordered = self.sizes, values[np.argsort(self.group_index, kind="stable")]
        starts, means = np.cumsum(sizes) - sizes, values[self.first]
        for _ in range(2):  # the first pass loses precision if a group's first row is an outlier
            means = means + np.add.reduceat(ordered - means.repeat(sizes, axis=0), starts) / sizes[:, None]
        return means


def group_rows(columns: Iterable[np.ndarray], row_count: int, max_groups: float) -> RowGroups | None:
    """Group the rows that are equal in every column. Return None for more than `max_groups` groups."""
    if max_groups < 1:
        return None
    first, groups = np.zeros(1, np.int64), np.zeros(row_count, np.int64)
    for column in columns:
        if column.dtype == np.float64:  # compare bits, since 0.0 and -0.0 differ under arctan2 and division
            column = column.view(np.int64)
        if (column == column[first][groups]).all():
            continue
        values = np.unique(column)
        if len(values) > max_groups:
            return None
        codes = groups * len(values) + np.searchsorted(values, column)
        _, first, groups = np.unique(codes, return_index=True, return_inverse=True)
        if len(first) > max_groups:
            return None
    return RowGroups(first, groups)


def compute_grouped_qr(design: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows of R in each group's QR factorisation, with their group and their rank in it."""
    sizes = np.bincount(groups)
    order, starts = np.argsort(groups, kind="stable"), np.cumsum(sizes) - sizes
    classes = np.frexp(sizes)[1]  # groups within a factor 2 in size are padded and factored together
    pieces = []
    for size_class in np.unique(classes[sizes > 0]):
        members = np.flatnonzero(classes == size_class)
        ranks = np.arange(sizes[members].max())
        present = ranks < sizes[members, None]
        stack = design[order[np.where(present, starts[members, None] + ranks, 0)]]
        stack[~present] = 0
        triangles = np.asarray(np.linalg.qr(stack, mode="r"))
        member, rank = np.nonzero(present[:, : triangles.shape[1]])
        pieces.append((triangles[member, rank], members[member], rank))
    triangles, group, rank = map(np.concatenate, zip(*pieces, strict=True))
    return triangles, group, rank
