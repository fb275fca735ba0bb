"""Symbolic Cholesky factorisation of a union of cliques, with a cap on the width of a row."""

from libc.stdlib cimport qsort

import numpy as np


cdef int compare_indices(const void *a, const void *b) noexcept nogil:
    cdef Py_ssize_t left = (<const Py_ssize_t *>a)[0], right = (<const Py_ssize_t *>b)[0]
    return (left > right) - (left < right)


def compute_symbolic_cholesky(
    const Py_ssize_t[::1] starts, const Py_ssize_t[::1] members, Py_ssize_t dim, Py_ssize_t max_parents,
    Py_ssize_t max_entries,
):
    """Return (starts, columns, exact) of a lower triangle in which each row's parents form a clique.

    Clique c is members[starts[c]:starts[c + 1]], in ascending order. Rows are eliminated last first. A
    row with over `max_parents` keeps the earliest, and `exact` is then False. Returns None if the
    triangle has over `max_entries`.
    """
    cdef Py_ssize_t clique_count = starts.shape[0] - 1, clique, row, entry, node, width, entry_count = 0
    if (
        clique_count < 0 or starts[0] != 0 or starts[clique_count] != members.shape[0]
        or np.any(np.diff(starts) < 0)
    ):
        raise ValueError("starts do not partition members")
    if members.shape[0] and not 0 <= np.min(members) <= np.max(members) < dim:
        raise ValueError("a member is out of range")
    # Each clique is in the linked list of its last member. So is each eliminated row, numbered after the
    # cliques.
    cdef Py_ssize_t[::1] list_heads = np.full(dim, -1, np.intp)
    cdef Py_ssize_t[::1] list_next = np.empty(clique_count + dim, np.intp)
    cdef Py_ssize_t[::1] last_visited_row = np.full(dim, -1, np.intp), candidates = np.empty(dim, np.intp)
    cdef Py_ssize_t[::1] row_starts = np.empty(dim, np.intp), widths = np.empty(dim, np.intp)
    cdef Py_ssize_t[::1] parents = np.empty(max(1, min(max_entries, dim * min(max_parents, dim))), np.intp)
    cdef const Py_ssize_t *source
    cdef Py_ssize_t length
    cdef bint exact = True
    for clique in range(clique_count):
        if starts[clique + 1] > starts[clique]:
            row = members[starts[clique + 1] - 1]
            list_next[clique], list_heads[row] = list_heads[row], clique
    for row in range(dim - 1, -1, -1):
        width, clique = 0, list_heads[row]
        while clique >= 0:
            if clique < clique_count:
                source, length = &members[starts[clique]], starts[clique + 1] - starts[clique]
            else:
                source, length = &parents[row_starts[clique - clique_count]], widths[clique - clique_count]
            for entry in range(length):
                node = source[entry]
                if node < row and last_visited_row[node] != row:
                    last_visited_row[node], candidates[width] = row, node
                    width += 1
            clique = list_next[clique]
        qsort(&candidates[0], width, sizeof(Py_ssize_t), compare_indices)
        if width > max_parents:
            width, exact = max_parents, False
        if entry_count + width + dim > max_entries:
            return None
        for entry in range(width):
            parents[entry_count + entry] = candidates[entry]
        row_starts[row], widths[row] = entry_count, width
        entry_count += width
        if width:
            node = candidates[width - 1]
            list_next[clique_count + row], list_heads[node] = list_heads[node], clique_count + row
    return *build_closed_pattern(parents, row_starts, widths, entry_count), exact


cdef build_closed_pattern(
    Py_ssize_t[::1] parents, Py_ssize_t[::1] row_starts, Py_ssize_t[::1] widths, Py_ssize_t total
):
    """Build the CSR pattern. Each row keeps only the parents that its last parent also has."""
    cdef Py_ssize_t dim = widths.shape[0], row, entry, last, parent_entry, entry_count = 0
    cdef Py_ssize_t[::1] starts = np.zeros(dim + 1, np.intp), columns = np.empty(total + dim, np.intp)
    for row in range(dim):
        if widths[row]:
            last = parents[row_starts[row] + widths[row] - 1]
            parent_entry = starts[last]
            for entry in range(row_starts[row], row_starts[row] + widths[row]):
                while columns[parent_entry] < parents[entry]:
                    parent_entry += 1
                if columns[parent_entry] == parents[entry]:
                    columns[entry_count] = parents[entry]
                    entry_count += 1
        columns[entry_count] = row
        entry_count += 1
        starts[row + 1] = entry_count
    return np.asarray(starts), np.asarray(columns)[:entry_count]
