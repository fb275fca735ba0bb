cdef class Estimate:
    cdef readonly double value
    cdef readonly double stderr "standard_error"  # C reserves the name stderr


# A running mean and variance. Sums are relative to the first value, so a large mean causes no cancellation.
cdef struct Moments:
    double count, origin, total, squares
    bint saw_minus_infinity


cdef void clear_moments(Moments *moments) noexcept nogil
cdef void add_observations(Moments *moments, const double *values, Py_ssize_t count) noexcept nogil
cdef void merge_moments(Moments *moments, const Moments *other) noexcept nogil

# The mean and its standard error: -inf and inf after a -inf, and a NaN value after a NaN or +inf.
cdef Estimate summarise_moments(const Moments *moments)
