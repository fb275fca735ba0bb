"""Monte Carlo estimates and their standard errors."""

cimport cython
from libc.math cimport INFINITY, NAN, isfinite, isnan, sqrt


cdef double TOTAL_SCALE = 2.0**-40  # scales the totals, so that huge values do not overflow them


@cython.freelist(4)
cdef class Estimate:
    """A Monte Carlo estimate.

    Attributes
    ----------
    value : float
    stderr : float
        Its standard error; infinite if the draws cannot estimate it.

    Examples
    --------
    >>> import fastelbo as fe
    >>> fe.Estimate(-31.5, 0.25)
    Estimate(value=-31.5, stderr=0.25)
    """

    def __init__(self, double value, double stderr):
        self.value = value
        self.stderr = stderr

    def __float__(self):
        return self.value

    def __eq__(self, other):
        if not isinstance(other, Estimate):
            return NotImplemented
        return self.value == other.value and self.stderr == other.stderr

    def __hash__(self):
        return hash((self.value, self.stderr))

    def __reduce__(self):
        return Estimate, (self.value, self.stderr)

    def __repr__(self):
        return f"Estimate(value={self.value!r}, stderr={self.stderr!r})"


cdef void clear_moments(Moments *moments) noexcept nogil:
    moments.count = moments.origin = moments.total = moments.squares = 0
    moments.saw_minus_infinity = False


cdef void add_observations(Moments *moments, const double *values, Py_ssize_t count) noexcept nogil:
    cdef double total = 0, squares = 0, difference
    cdef Py_ssize_t k
    if moments.count == 0 and isfinite(values[0]):
        moments.origin = values[0]
    for k in range(count):
        if values[k] == -INFINITY:
            moments.saw_minus_infinity = True
            continue
        difference = values[k] - moments.origin if values[k] < INFINITY else NAN
        total += difference * TOTAL_SCALE
        squares += difference * difference
    moments.count += count
    moments.total += total
    moments.squares += squares


cdef void merge_moments(Moments *moments, const Moments *other) noexcept nogil:
    cdef double shift = other.origin - moments.origin
    moments.squares += other.squares + shift * (2 * other.total / TOTAL_SCALE + shift * other.count)
    moments.total += other.total + shift * TOTAL_SCALE * other.count
    moments.count += other.count
    moments.saw_minus_infinity |= other.saw_minus_infinity


cdef Estimate summarise_moments(const Moments *moments):
    cdef Estimate estimate = Estimate.__new__(Estimate)
    cdef double count = moments.count, offset = moments.total / count / TOTAL_SCALE
    cdef double squared_deviations = moments.squares - count * offset * offset
    estimate.value = moments.origin + offset
    estimate.stderr = INFINITY
    if moments.saw_minus_infinity and not isnan(offset):
        estimate.value = -INFINITY
    elif count > 1 and isfinite(squared_deviations):
        estimate.stderr = sqrt(max(squared_deviations, 0) / (count * (count - 1)))
    return estimate


@cython.final
cdef class RunningMean:
    """The mean and standard error of values that are added in batches."""

    cdef Moments moments

    def __cinit__(self):
        clear_moments(&self.moments)

    def add_values(self, const double[::1] values):
        if values.shape[0]:
            add_observations(&self.moments, &values[0], values.shape[0])

    def get_estimate(self):
        return summarise_moments(&self.moments)
