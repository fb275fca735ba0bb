"""`elbo` and `elbo_and_grad`, which validate their arguments and run the loop in elbo_job.pyx."""

from functools import partial

import numpy as np

cimport numpy as cnp
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.math cimport isnan

from fastelbo._native.arguments cimport get_data
from fastelbo._native.density cimport NativeDensity, check_model
from fastelbo._native.elbo_job cimport ENTROPY, STICKING_THE_LANDING, VALUE_ONLY, ElboJob
from fastelbo._native.family_kernels cimport FamilyKernels, read_noise
from fastelbo._native.pool cimport check_thread_limit
from fastelbo._native.target cimport Target

from fastelbo._native import guided
from fastelbo.errors import ModelError
from fastelbo.quasi_monte_carlo import estimate_sobol_mean

cnp.import_array()

cdef enum:
    VALUE_DRAWS = 1000
    GRADIENT_DRAWS = 64

DEFAULT_VALUE_DRAWS = VALUE_DRAWS
DEFAULT_GRADIENT_DRAWS = GRADIENT_DRAWS

cdef object GuideBase = guided.GuideBase  # saves a lookup in each call


cdef inline bint is_guide(q):
    return PyObject_TypeCheck(q, <PyTypeObject *>GuideBase)  # isinstance is slow when the result is False


cpdef FamilyKernels get_family_kernels(model, q):
    """Check the arguments ``model`` (a density or a target) and ``q``, and return q's kernels."""
    cdef Py_ssize_t dim = (<Target>model).dim if isinstance(model, Target) else check_model(model).dim
    kernels = getattr(q, "_kernels", None)
    if not isinstance(kernels, FamilyKernels):
        raise TypeError(f"q must be a variational family such as MeanField, not {type(q).__name__}")
    if (<FamilyKernels>kernels).dim != dim:
        raise ValueError(f"q has {kernels.dim} dimensions, but the model has {dim}")
    return <FamilyKernels>kernels


cdef ElboJob create_job(model, q, draws, seed, noise, bint gradient, estimator):
    return prepare_job(ElboJob.__new__(ElboJob), model, q, draws, seed, noise, gradient, estimator)


cdef ElboJob prepare_job(ElboJob job, model, q, draws, seed, noise, bint gradient, estimator):
    job.kernels = get_family_kernels(model, q)
    if gradient:
        job.estimator = STICKING_THE_LANDING if is_stl_estimator(estimator) else ENTROPY
    job.noise_keepalive = read_noise(
        &job.noise, job.kernels.noise_dim, draws, seed, noise, GRADIENT_DRAWS if gradient else VALUE_DRAWS
    )
    return job


cpdef bint is_stl_estimator(estimator) except -1:
    """Check an ``estimator`` argument, and return whether it selects sticking the landing (STL)."""
    if estimator is None:
        return True
    if not isinstance(estimator, str) or estimator not in ("entropy", "stl"):
        raise ValueError(f"estimator must be 'entropy' or 'stl', not {estimator!r}")
    return estimator == "stl"


cdef int compute_or_raise(ElboJob job, NativeDensity model, threads) except -1:
    cdef int limit = check_thread_limit(threads)
    cdef Target target = model.get_target(job.estimator != VALUE_ONLY, job.noise.draws == 1)
    job.target = target.select_for_draws(job.noise.draws)
    job.compute_estimate(limit)
    if isnan(job.estimate.value) or job.gradient_has_nan:
        job.error_model = model
        job.compute_estimate(1)
        raise ModelError("the estimate overflowed to NaN: q's parameters are too extreme for this model")
    return 0


def elbo(model, q, *, draws=None, seed=None, noise=None, threads=None, bint sobol=False):
    """Estimate the evidence lower bound, the mean of log p(x, z) - log q(z) over draws z from q.

    Parameters
    ----------
    model : Density
        From `Model`, `from_log_density` or `from_gradient`.
    q : Family or Guide
        The approximation. A family lies on the model's unconstrained scale.
    draws : int, default 1000
    seed : int, numpy.random.Generator or None
        The same int gives the same bits, for any number of threads.
    noise : array_like, shape (draws, q.noise_dim), optional
        Standard normals to use in place of `draws` and `seed`.
    threads : int, optional
        The maximum number of threads. By default, as many as the CPU affinity allows.
    sobol : bool, default False
        Use scrambled Sobol points. From 16 draws on, they form at least 16 randomly shifted replicates,
        whose variance gives the standard error. `draws` is rounded up to whole replicates.

    Returns
    -------
    Estimate
        ``-inf``, with an infinite standard error, if a draw falls where the density is zero.

    Raises
    ------
    ModelError
        If the log density is NaN or ``+inf`` at a draw.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=2)
    >>> estimate = fe.elbo(model, fe.MeanField([0, 0], [1, 1]), draws=100, seed=0)
    >>> round(estimate.value, 6), round(estimate.stderr, 6)  # q is exact: log(2 pi), with no error
    (1.837877, 0.0)
    """
    if is_guide(q):
        if sobol:
            raise ValueError("sobol=True applies to the built-in families, and not to a Guide")
        return q._estimate(model, False, draws, seed, noise, threads, None)[0]
    if sobol:
        if noise is not None:
            raise ValueError("sobol=True makes its own noise: pass one or the other")
        return estimate_sobol_mean(
            partial(elbo, model, q, threads=threads), get_family_kernels(model, q).noise_dim,
            VALUE_DRAWS if draws is None else draws, seed,
        )
    cdef ElboJob job = create_job(model, q, draws, seed, noise, False, None)
    compute_or_raise(job, model, threads)
    return job.estimate


def elbo_and_grad(model, q, *, draws=None, seed=None, noise=None, threads=None, estimator=None):
    """Estimate the evidence lower bound and, without bias, its gradient in q's parameters.

    Parameters
    ----------
    model, q, seed, noise, threads
        As for `elbo`.
    draws : int, default 64
    estimator : {"entropy", "stl"}, default "stl"
        "entropy" differentiates q's entropy in closed form. "stl" (sticking the landing) differentiates
        log q along the draws, and has no variance when q is the posterior.

    Returns
    -------
    estimate : Estimate
    gradient : Gradient
        With q's own parameter names, such as ``loc`` and ``scale``. It is an ascent direction. For a `Guide`,
        a dict with every param of the guide and the model.

    Raises
    ------
    ModelError
        If the log density is NaN or ``+inf`` at a draw, or the gradient comes out NaN.

    Warns
    -----
    RuntimeWarning
        If a traced density jumps in a latent, which biases the gradient.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=2)
    >>> q = fe.MeanField([1, -2], [1, 1])
    >>> estimate, gradient = fe.elbo_and_grad(model, q, draws=64, seed=0, estimator="stl")
    >>> gradient.loc.round(6)
    array([-1.,  2.])
    """
    if getattr(model, "_jump_sites", None):
        model._warn_of_jumps()
    if is_guide(q):
        return q._estimate(model, True, draws, seed, noise, threads, estimator)
    cdef ElboJob job = create_job(model, q, draws, seed, noise, True, estimator)
    compute_or_raise(job, model, threads)
    return job.estimate, job.gradient


def estimate_elbo_on_target(
    Target target not None, q, *, bint gradient, draws=None, seed=None, noise=None, threads=None,
    estimator=None,
):
    """Return the estimate and the gradient (or None) on `target`. NaN is returned, not raised."""
    cdef ElboJob job = create_job(target, q, draws, seed, noise, gradient, estimator)
    job.target = target
    job.compute_estimate(check_thread_limit(threads))
    return job.estimate, job.gradient


def compute_log_weights_on_target(
    Target target not None, q, *, draws=None, seed=None, noise=None, threads=None
):
    """Return log p - log q of every draw on `target`. After a NaN, the rest of its chunk is NaN too."""
    cdef ElboJob job = create_job(target, q, draws, seed, noise, False, None)
    cdef cnp.ndarray log_weights = np.empty(job.noise.draws)
    job.target = target
    job.log_weights = get_data(log_weights)
    job.compute_estimate(check_thread_limit(threads))
    return log_weights
