from fastelbo._native.target cimport Target


cdef class NativeDensity:
    cdef readonly Py_ssize_t dim
    cdef list targets

    cdef Target get_target(self, bint gradient, bint single)
    cdef object evaluate_points(self, object z, bint gradient, object threads)


cpdef NativeDensity check_model(object model)
