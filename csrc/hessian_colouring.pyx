"""Star colouring of a sparse symmetric matrix, so that one product for each colour gives every entry."""

import numpy as np


def colour_rows(const Py_ssize_t[::1] starts, const Py_ssize_t[::1] columns):
    """Colour the rows of a lower triangle in CSR form, which includes its diagonal.

    Entry (i, j) is then element j of the symmetric matrix times the indicator vector of the colour of i.
    Rows are coloured greedily, last first, so rows of high degree should come last.
    """
    cdef Py_ssize_t dim = starts.shape[0] - 1, row, entry, other, column, colour
    if dim < 0 or starts[0] != 0 or starts[dim] != columns.shape[0] or np.any(np.diff(starts) < 1):
        raise ValueError("starts must partition columns into rows that are not empty")
    rows = np.repeat(np.arange(dim), np.diff(starts))
    if np.any(np.asarray(columns) < 0) or np.any(np.asarray(columns) > rows):
        raise ValueError("columns must lie in the lower triangle")
    # The transpose: the rows that hold each column.
    cdef Py_ssize_t[::1] column_starts = np.append(0, np.bincount(columns, minlength=dim).cumsum())
    cdef Py_ssize_t[::1] column_rows = rows[np.argsort(columns, kind="stable")]
    cdef Py_ssize_t[::1] colours = np.zeros(dim, np.intp), excluded_for_row = np.full(dim + 1, -1, np.intp)
    cdef Py_ssize_t neighbour, lower_count, colour_count = 0, excluded_count
    for row in range(dim - 1, -1, -1):
        lower_count, excluded_count = starts[row + 1] - starts[row], 0
        # A later row conflicts with this one if its own entries include any neighbour of this one.
        for neighbour in range(lower_count + column_starts[row + 1] - column_starts[row]):
            if neighbour < lower_count:
                column = columns[starts[row] + neighbour]
            else:
                column = column_rows[column_starts[row] + neighbour - lower_count]
            for entry in range(column_starts[column], column_starts[column + 1]):
                other = column_rows[entry]
                if other > row and excluded_for_row[colours[other]] != row:
                    excluded_for_row[colours[other]] = row
                    excluded_count += 1
            if excluded_count == colour_count:
                break
        colour = 0
        while excluded_for_row[colour] == row:
            colour += 1
        colours[row], colour_count = colour, max(colour_count, colour + 1)
    return np.asarray(colours)
