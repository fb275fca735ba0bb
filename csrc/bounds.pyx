"""The loop over groups of k draws, for the importance-weighted and Rényi bounds.

With weights w = p / q and power = 1 - alpha, a group's value is log(mean(w^power)) / power. Its doubly
reparameterised gradient (Tucker et al., 2019; Daudel et al., 2023) is that of sticking the landing, with
each draw scaled by alpha s + power s^2, where s is the draw's fraction of the group's sum of w^power.

s is known only at the end of a group, so a group's gradients are stored in scratch memory. A group too large
for that is evaluated twice, from the same noise.
"""

from math import gcd

cimport cython
from libc.math cimport INFINITY, NAN, exp, isnan, log

from fastelbo._native.elbo cimport compute_or_raise, prepare_job
from fastelbo._native.elbo_job cimport VALUE_ONLY, ElboJob, get_sums
from fastelbo._native.estimate cimport Moments, add_observations
from fastelbo._native.family_kernels cimport Block, get_block
from fastelbo._native.pool cimport check_thread_limit
from fastelbo._native.simd cimport ceil_div, pad_size, specialise, unaliased, vectorised
from fastelbo._native.target cimport Target

cdef enum:
    MAX_STORED_ELEMENTS = 1 << 22  # 32 MB a thread
    MIN_PADDED_GROUP_SIZE = 64  # smaller groups share blocks, to avoid padding lanes


# A running sum of w^power, as exp(power * max_log_weight) * total.
cdef struct PowerSum:
    double max_log_weight, total


@cython.final
cdef class BoundJob(ElboJob):
    """A chunk processes `span` draws at a time: as many whole groups as fit in a batch, or one group."""

    cdef Py_ssize_t k, span
    cdef double alpha, power

    cdef int compute_estimate(self, int threads) except -1:
        cdef Py_ssize_t dim = self.target.dim, width = self.target.width, draws = self.noise.draws
        cdef Py_ssize_t k = self.k, capacity = MIN_PADDED_GROUP_SIZE
        self.threads = threads
        if self.estimator != VALUE_ONLY:
            self.sums_size = pad_size(self.kernels.sums_size)
            capacity = MAX_STORED_ELEMENTS // (self.kernels.noise_dim + 2 * dim + 2)
        capacity = max(capacity, self.target.batch)
        cdef Py_ssize_t group_count = max(
            width // gcd(k, width) if k < MIN_PADDED_GROUP_SIZE else 1, self.target.batch // k
        )
        self.span = k * max(1, min(group_count, capacity // k, draws // k))
        self.batch = width * ceil_div(self.span, width) if k <= capacity else self.target.batch
        return self.run_chunks(min(self.count_chunks(), ceil_div(draws, self.span)))

    cdef int run(self, Py_ssize_t chunk, double *scratch) except -1 nogil:
        cdef Py_ssize_t span_count = ceil_div(self.noise.draws, self.span)
        cdef Py_ssize_t first = span_count * chunk // self.tasks * self.span
        cdef Py_ssize_t end = min(span_count * (chunk + 1) // self.tasks * self.span, self.noise.draws)
        cdef Moments *moments = self.start_chunk(chunk)
        cdef Block batch = self.partition_scratch(scratch)
        while first < end and not isnan(moments.total) and not self.should_stop(scratch):
            if self.k <= self.batch:
                self.process_stored_groups(&batch, first, min(self.span, end - first), moments)
            else:
                self.process_streamed_group(&batch, first, moments)
            first += self.span
        return 0

    cdef int process_stored_groups(
        self, Block *batch, Py_ssize_t first, Py_ssize_t count, Moments *moments
    ) except -1 nogil:
        cdef double *values = batch.log_weight
        cdef double *factors = batch.log_q  # reuses log_q, which is no longer needed
        cdef PowerSum group
        cdef Py_ssize_t index, offset
        self.compute_log_weights_in_parts(batch, first, count)
        for index in range(count // self.k):
            offset = index * self.k
            group.max_log_weight, group.total = -INFINITY, 0
            self.add_to_power_sum(&group, values + offset, factors + offset, self.k)
            values[index] = self.compute_group_value(&group)
            if self.estimator != VALUE_ONLY:
                self.convert_terms_to_factors(&group, factors + offset, self.k)
        add_observations(moments, values, count // self.k)
        if self.estimator != VALUE_ONLY:
            self.accumulate_weighted_gradients(batch, factors, count, get_sums(moments))
        return 0

    cdef int process_streamed_group(self, Block *batch, Py_ssize_t first, Moments *moments) except -1 nogil:
        cdef PowerSum group, second_pass
        cdef double *values = batch.log_weight
        cdef Py_ssize_t offset = 0, count
        group.max_log_weight, group.total = -INFINITY, 0
        while offset < self.k and not self.should_stop(batch.noise):
            count = min(self.batch, self.k - offset)
            self.compute_log_weights(batch, first + offset, count)
            self.add_to_power_sum(&group, values, values, count)
            offset += count
        cdef double value = self.compute_group_value(&group)
        add_observations(moments, &value, 1)

        # Max_log_weight is final, so the recomputed terms are on the group's scale.
        offset, second_pass = 0, group
        while self.estimator != VALUE_ONLY and offset < self.k and not self.should_stop(batch.noise):
            count = min(self.batch, self.k - offset)
            self.compute_log_weights(batch, first + offset, count)
            self.add_to_power_sum(&second_pass, values, values, count)
            self.convert_terms_to_factors(&group, values, count)
            self.accumulate_weighted_gradients(batch, values, count, get_sums(moments))
            offset += count
        return 0

    cdef int compute_log_weights_in_parts(
        self, Block *batch, Py_ssize_t first, Py_ssize_t count
    ) except -1 nogil:
        """Split a long batch, so that each part stays in the cache and signals are checked between parts."""
        cdef Py_ssize_t size = max(self.target.batch, self.kernels.batch), offset = 0
        cdef Block part
        while offset < count and not (offset and self.should_stop(batch.noise)):
            part = get_block(batch, offset, self.kernels.dim, self.kernels.noise_dim)
            self.compute_log_weights(&part, first + offset, min(size, count - offset))
            offset += size
        return 0

    cdef void add_to_power_sum(
        self, PowerSum *group, const double *values, double *terms, Py_ssize_t count
    ) noexcept nogil:
        """Add draws to the sum, and write their terms. NaN or +inf makes the total NaN."""
        cdef double max_log_weight = group.max_log_weight, total = group.total
        cdef Py_ssize_t offset
        for offset in range(count):
            max_log_weight = values[offset] if values[offset] > max_log_weight else max_log_weight
        if total > 0 and max_log_weight > group.max_log_weight:
            total *= exp(self.power * (group.max_log_weight - max_log_weight))
        for offset in range(count):
            terms[offset] = 0 if values[offset] == -INFINITY else exp(
                self.power * (values[offset] - max_log_weight)
            )
            total += terms[offset]
        group.max_log_weight, group.total = max_log_weight, total

    cdef double compute_group_value(self, const PowerSum *group) noexcept nogil:
        return NAN if isnan(group.total) else group.max_log_weight + log(group.total / self.k) / self.power

    cdef void convert_terms_to_factors(
        self, const PowerSum *group, double *terms, Py_ssize_t count
    ) noexcept nogil:
        """Turn terms into the gradients' factors, times k since `finish` averages over draws."""
        cdef double inverse = 1 / group.total if group.total > 0 else 0, normalised_weight
        cdef Py_ssize_t offset
        for offset in range(count):
            normalised_weight = terms[offset] * inverse
            terms[offset] = self.k * normalised_weight * (self.alpha + self.power * normalised_weight)

    cdef void accumulate_weighted_gradients(
        self, Block *batch, double *factors, Py_ssize_t count, double *sums
    ) noexcept nogil:
        cdef Py_ssize_t offset
        cdef Block block
        for offset in range(count, batch.width * ceil_div(count, batch.width)):
            factors[offset] = 0
        offset = 0
        while offset < count:
            block = get_block(batch, offset, self.kernels.dim, self.kernels.noise_dim)
            self.kernels.subtract_score(&block)
            scale_gradient(&block, self.kernels.dim, factors + offset)
            self.kernels.accumulate_gradient(&block, sums)
            offset += batch.width


cdef inline void scale_lanes(int width, Py_ssize_t dim, unaliased rows, const double *factors) noexcept nogil:
    """Scale each lane by its factor. A factor of 0 gives 0, even if the gradient is not finite."""
    cdef Py_ssize_t j, lane
    for j in range(dim):
        for lane in range(width):
            rows[j * width + lane] = (rows[j * width + lane] if factors[lane] != 0 else 0) * factors[lane]


cdef vectorised scale_gradient(Block *block, Py_ssize_t dim, const double *factors) noexcept nogil:
    specialise(scale_lanes, block.width, dim, block.gradient, factors)


def estimate_renyi_bound(model, q, Py_ssize_t k, double alpha, bint gradient, draws, seed, noise, threads):
    """Return the bound's estimate and its gradient (or None), for 0 <= alpha < 1.

    `model` is a density, or else a target, on which NaN is returned and not raised.
    """
    cdef BoundJob job = BoundJob.__new__(BoundJob)
    prepare_job(job, model, q, draws, seed, noise, gradient, "stl")
    if k < 1 or job.noise.draws % k:
        raise ValueError(f"the number of draws, {job.noise.draws}, must be a multiple of k = {k}")
    job.k, job.alpha, job.power = k, alpha, 1 - alpha
    if isinstance(model, Target):
        job.target = model
        job.compute_estimate(check_thread_limit(threads))
    else:
        compute_or_raise(job, model, threads)
    return job.estimate, job.gradient
