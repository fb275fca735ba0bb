from libc.stdint cimport uint64_t


# Write the standard normals of draws first .. first + width - 1 of the key's stream into a
# (dim, width) block. Keys come from arguments.derive_seed_key.
cdef void fill_normal(double *block, uint64_t key, uint64_t first, Py_ssize_t dim, int width) noexcept nogil
