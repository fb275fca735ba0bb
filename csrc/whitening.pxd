cdef class Whitening:
    # A bijection u -> z, on (dim, width) blocks. Threads share the object, and each has its own `work`, a
    # (work_rows, width) block. No two arguments overlap.
    cdef readonly Py_ssize_t dim, work_rows
    cdef object keepalive

    # Set z, and add log |det dz/du| to the `width` entries of log_jacobian, up to a constant that
    # `Coordinates.log_peak` accounts for. An affine map adds nothing.
    cdef void to_model(
        self, const double *u, double *z, double *log_jacobian, double *work, int width
    ) noexcept nogil

    # out = (dz/du)' gradient + the gradient of the log Jacobian in u. It may overwrite gradient and work.
    # Call it at most once after each to_model, with the same u and work.
    cdef void pull_back(
        self, const double *u, double *gradient, double *out, double *work, int width
    ) noexcept nogil
