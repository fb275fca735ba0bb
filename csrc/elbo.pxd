from fastelbo._native.density cimport NativeDensity
from fastelbo._native.elbo_job cimport ElboJob


# Check the public arguments, and set all that the job needs but its target.
cdef ElboJob prepare_job(ElboJob job, model, q, draws, seed, noise, bint gradient, estimator)

# Compute on the model's target, and raise its error in place of a NaN.
cdef int compute_or_raise(ElboJob job, NativeDensity model, threads) except -1
