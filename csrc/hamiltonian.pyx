"""Hamiltonian Monte Carlo with one chain in each lane, in whitened coordinates u.

At inverse temperature beta the chains keep p^beta N(0, I)^(1 - beta) invariant. Lanes share only the
leapfrog step: each has its own step size, and starts its next trajectory as soon as one ends.

A trajectory has a random duration. If the range of its energy exceeds MAX_ENERGY_RANGE, it is rerun with half
the step size, repeatedly, which lets chains enter high-curvature regions such as a funnel's neck. The range
is the same in both directions, so the move is reversible if every larger step size also fails on the reverse
trajectory. Otherwise the move is rejected. Failing trajectories end early, so they are cheap.
"""

import numpy as np

cimport cython
from libc.math cimport INFINITY, ceil, exp, isfinite
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from fastelbo._native.arguments cimport mix_bits
from fastelbo._native.noise cimport fill_normal
from fastelbo._native.pool cimport Job, check_thread_limit
from fastelbo._native.simd cimport MAX_WIDTH, ceil_div, pad_size, specialise, unaliased, vectorised
from fastelbo._native.target cimport Target
from fastelbo._native.vectors cimport dot
from fastelbo._native.whitening cimport Whitening


cdef extern from "threads.h" nogil:
    double read_clock "fe_seconds"()

cdef enum:
    MAX_STEPS = 512  # in a trajectory, before any halving
    MAX_HALVINGS = 12
    MAX_HALVED_STEPS = 1 << 14
    # A trajectory that still reaches zero density, or NaN, after this many halvings is rejected.
    MAX_BOUNDARY_HALVINGS = 2
    MAX_NAN_HALVINGS = 6
    MAX_JUMP_HALVINGS = 2  # no step size crosses a large jump, so with `has_jumps` it counts as a boundary

cdef double MAX_ENERGY_RANGE = 4  # nats; with a tuned step size on a Gaussian, the range is about 0.5


# A point of phase space. The gradient and the value are those of log p plus the log Jacobian.
cdef struct PhasePoint:
    double *u
    double *gradient
    double *momentum
    double value


cdef struct Chain:
    Py_ssize_t index, transition, steps, steps_left
    int halvings
    int reverse_halvings  # of the reverse trajectory being checked, or -1 on the forward one
    double step, start_energy, min_energy, max_energy
    PhasePoint current, proposal  # in rows


# The moving points, in (dim, width) blocks.
cdef struct Lanes:
    int width
    Py_ssize_t dim
    double *u
    double *gradient
    double *momentum
    double *value
    double[MAX_WIDTH] step, beta, squares


@cython.final
cdef class Transitions(Job):
    """Moves each row of `u`, in place, once for each of `betas`. Rows where p is not finite are unchanged.

    Durations are uniform between 0.4 and 1.6 times `duration`. Every `thin`-th state is kept (0: none).
    """

    cdef readonly object positions, gradients  # (kept, chains, dim); gradients only if asked for
    cdef readonly object log_ratios  # (1 + transitions, chains): log p + |u|^2 / 2, from the start on
    # Totals for each chain: acceptance probabilities of trajectories with no halving; trajectories that
    # reached zero density; trajectories that failed at every step size; and gradient evaluations.
    cdef readonly object acceptance, boundary_hits, divergences, evaluations

    cdef Target target
    cdef Whitening whitening
    cdef double[:, ::1] u, ratios_out
    cdef double[:, :, ::1] positions_out, gradients_out
    cdef double[::1] acceptance_out
    cdef int64_t[::1] boundary_hits_out, divergences_out, evaluations_out
    cdef const double[::1] betas
    cdef double step, duration, deadline, max_evaluations
    cdef uint64_t key
    cdef Py_ssize_t thin
    cdef bint keeps_gradients, has_jumps, timed_out

    def __init__(
        self, Target target not None, Whitening whitening not None, u, betas, double step, double duration,
        uint64_t key, Py_ssize_t thin=0, bint keep_gradients=False, bint has_jumps=False,
    ):
        self.target, self.whitening, self.u, self.betas = target, whitening, u, betas
        self.step, self.duration, self.key = step, duration, key
        self.thin, self.keeps_gradients, self.has_jumps = thin, keep_gradients, has_jumps
        chains, dim = u.shape
        if not dim == target.dim == whitening.dim or not (step > 0 and duration > 0 and thin >= 0):
            raise ValueError("the dimensions must agree, and the step and the duration must be positive")
        kept = len(betas) // thin if thin else 0
        self.positions_out = self.positions = np.empty((kept, chains, dim))
        self.gradients_out = self.gradients = np.zeros((kept * keep_gradients, chains, dim))
        self.ratios_out = self.log_ratios = np.empty((1 + len(betas), chains))
        self.acceptance_out = self.acceptance = np.zeros(chains)
        self.boundary_hits_out = self.boundary_hits = np.zeros(chains, np.int64)
        self.divergences_out = self.divergences = np.zeros(chains, np.int64)
        self.evaluations_out = self.evaluations = np.zeros(chains, np.int64)

    def compute(self, threads, double timeout, double max_evaluations=INFINITY):
        """Return whether all transitions ended within `timeout` and `max_evaluations` gradients a chain.

        If not, only `u` and the counts are valid.
        """
        cdef Target target = self.target
        cdef Py_ssize_t size = pad_size(target.dim * target.width)
        cdef double steps = self.u.shape[0] * (1 + self.betas.shape[0] * ceil(self.duration / self.step))
        cdef double seconds_per_unit = target.seconds_per_point
        cdef Py_ssize_t work_size = pad_size(target.work_size) + self.whitening.work_rows * target.width
        self.deadline, self.max_evaluations = read_clock() + timeout, max_evaluations
        self.execute(
            ceil_div(self.u.shape[0], target.width), 0, 11 * size + MAX_WIDTH + work_size,
            1 if target.needs_gil else check_thread_limit(threads), steps, &seconds_per_unit,
        )
        return not self.timed_out

    cdef int run(self, Py_ssize_t task, double *scratch) except -1 nogil:
        cdef int width = self.target.width, lane, active_count = 0
        cdef int count = min(width, self.u.shape[0] - task * width)
        cdef Py_ssize_t dim = self.target.dim, size = pad_size(dim * width), iteration = 0
        cdef Chain[MAX_WIDTH] chains
        cdef Lanes lanes
        cdef double *rows
        lanes.width, lanes.dim, lanes.value = width, dim, scratch + 11 * size
        lanes.u, lanes.gradient, lanes.momentum = scratch, scratch + size, scratch + 2 * size
        memset(lanes.momentum, 0, size * sizeof(double))
        if scratch == self.caller_scratch:
            self.checks_signals = True  # halvings can make a job much longer than its estimate

        for lane in range(width):
            chains[lane].index, chains[lane].transition = task * width + min(lane, count - 1), 0
            rows = scratch + 5 * size + 6 * lane * dim
            chains[lane].current = PhasePoint(rows, rows + dim, rows + 2 * dim, 0)
            chains[lane].proposal = PhasePoint(rows + 3 * dim, rows + 4 * dim, rows + 5 * dim, 0)
            memcpy(rows, &self.u[chains[lane].index, 0], dim * sizeof(double))
            set_lane_idle(&lanes, lane, &chains[lane])
        self.evaluate_lanes(&lanes, scratch + 3 * size, count)
        for lane in range(count):
            active_count += self.start_chain(&lanes, lane, &chains[lane])

        while active_count:
            if iteration + 2 > self.max_evaluations:
                self.timed_out = True
                break
            iteration += 1
            if self.should_stop(scratch):
                break
            if (iteration % 8 == 0 or self.target.needs_gil) and read_clock() > self.deadline:
                self.timed_out = True
                break
            begin_step(&lanes)
            self.evaluate_lanes(&lanes, scratch + 3 * size, count)
            end_step(&lanes)
            for lane in range(count):
                if lanes.step[lane] != 0:
                    self.process_step(&lanes, lane, &chains[lane])
                    active_count -= lanes.step[lane] == 0
        for lane in range(count):
            memcpy(&self.u[chains[lane].index, 0], chains[lane].current.u, dim * sizeof(double))
            self.evaluations_out[chains[lane].index] = 1 + iteration
        return 0

    cdef int evaluate_lanes(self, Lanes *lanes, double *z, int count) except -1 nogil:
        cdef double *gradient = z + pad_size(lanes.dim * lanes.width)
        cdef double *map_work = lanes.value + MAX_WIDTH + pad_size(self.target.work_size)
        cdef double[MAX_WIDTH] log_jacobian
        cdef int lane
        memset(log_jacobian, 0, sizeof(log_jacobian))
        self.whitening.to_model(lanes.u, z, log_jacobian, map_work, lanes.width)
        self.target.evaluate(z, gradient, lanes.value, lanes.value + MAX_WIDTH, count)
        self.whitening.pull_back(lanes.u, gradient, lanes.gradient, map_work, lanes.width)
        for lane in range(lanes.width):
            lanes.value[lane] += log_jacobian[lane]
        return 0

    cdef bint start_chain(self, Lanes *lanes, int lane, Chain *chain) noexcept nogil:
        """Record the initial state, and return whether the chain has transitions to run."""
        cdef Py_ssize_t transition, dim = lanes.dim
        copy_from_lane(lanes, lane, &chain.current)
        cdef double ratio = chain.current.value + 0.5 * dot(chain.current.u, chain.current.u, dim)
        self.ratios_out[0, chain.index] = ratio
        if self.betas.shape[0] and isfinite(ratio + dot(chain.current.gradient, chain.current.gradient, dim)):
            self.begin_transition(lanes, lane, chain)
            return True
        for transition in range(self.betas.shape[0]):
            self.ratios_out[1 + transition, chain.index] = ratio
        for transition in range(self.positions_out.shape[0]):
            memcpy(&self.positions_out[transition, chain.index, 0], chain.current.u, dim * sizeof(double))
        return False

    cdef inline uint64_t get_draw_index(self, Chain *chain) noexcept nogil:
        return chain.transition * self.u.shape[0] + chain.index

    cdef inline double draw_uniform(self, Chain *chain, int stream) noexcept nogil:
        cdef uint64_t counter = 2 * self.get_draw_index(chain) + stream
        return (mix_bits(mix_bits(self.key) + counter * 0x9E3779B97F4A7C15ULL) >> 11) / 9007199254740992.0

    cdef void begin_transition(self, Lanes *lanes, int lane, Chain *chain) noexcept nogil:
        cdef double duration = self.duration * (0.4 + 1.2 * self.draw_uniform(chain, 0))
        fill_normal(chain.current.momentum, self.key, self.get_draw_index(chain), lanes.dim, 1)
        chain.steps = <Py_ssize_t>min(ceil(duration / self.step), MAX_STEPS)
        chain.step = min(self.step, duration / chain.steps)
        chain.halvings, chain.reverse_halvings = 0, -1
        lanes.beta[lane] = self.betas[chain.transition]
        start_trajectory(lanes, lane, chain)
        chain.start_energy = chain.min_energy

    cdef inline void process_step(self, Lanes *lanes, int lane, Chain *chain) noexcept nogil:
        cdef double energy = 0.5 * lanes.squares[lane] - lanes.beta[lane] * lanes.value[lane]
        cdef bint is_forward = chain.reverse_halvings < 0, finite = isfinite(energy)
        cdef bint at_boundary = lanes.value[lane] == -INFINITY
        cdef int halvings = chain.halvings if is_forward else chain.reverse_halvings
        chain.min_energy, chain.max_energy = min(chain.min_energy, energy), max(chain.max_energy, energy)
        chain.steps_left -= 1
        if finite and chain.max_energy - chain.min_energy <= MAX_ENERGY_RANGE:
            if chain.steps_left == 0 and is_forward:
                self.apply_metropolis_test(lanes, lane, chain, exp(min(0, chain.start_energy - energy)))
            elif chain.steps_left == 0:
                self.end_transition(lanes, lane, chain)  # the reverse trajectory needs fewer halvings: reject
        elif not finite and halvings >= (MAX_BOUNDARY_HALVINGS if at_boundary else MAX_NAN_HALVINGS):
            # Rejection at zero density is valid, since that is the support's boundary. NaN counts as a
            # divergence.
            self.boundary_hits_out[chain.index] += is_forward and at_boundary
            self.divergences_out[chain.index] += is_forward and not at_boundary
            self.end_transition(lanes, lane, chain)
        elif not is_forward:
            self.check_reverse_trajectory(lanes, lane, chain)
        elif self.has_jumps and finite and chain.halvings >= MAX_JUMP_HALVINGS:
            self.boundary_hits_out[chain.index] += 1
            self.end_transition(lanes, lane, chain)
        elif chain.halvings == MAX_HALVINGS or chain.steps << (chain.halvings + 1) > MAX_HALVED_STEPS:
            self.divergences_out[chain.index] += 1
            self.end_transition(lanes, lane, chain)
        else:
            chain.halvings += 1
            start_trajectory(lanes, lane, chain)

    cdef void apply_metropolis_test(
        self, Lanes *lanes, int lane, Chain *chain, double acceptance_probability
    ) noexcept nogil:
        if chain.halvings == 0:
            self.acceptance_out[chain.index] += acceptance_probability
        if self.draw_uniform(chain, 1) < acceptance_probability:
            copy_from_lane(lanes, lane, &chain.proposal)
            self.check_reverse_trajectory(lanes, lane, chain)
        else:
            self.end_transition(lanes, lane, chain)

    cdef void check_reverse_trajectory(self, Lanes *lanes, int lane, Chain *chain) noexcept nogil:
        """Run the reverse trajectory at the next step size, or accept if all larger ones failed."""
        chain.reverse_halvings += 1
        if chain.reverse_halvings < chain.halvings:
            start_trajectory(lanes, lane, chain)
        else:
            chain.current, chain.proposal = chain.proposal, chain.current
            self.end_transition(lanes, lane, chain)

    cdef void end_transition(self, Lanes *lanes, int lane, Chain *chain) noexcept nogil:
        cdef Py_ssize_t kept, dim = lanes.dim
        cdef PhasePoint *current = &chain.current
        chain.transition += 1
        self.ratios_out[chain.transition, chain.index] = current.value + 0.5 * dot(current.u, current.u, dim)
        if self.thin and chain.transition % self.thin == 0:
            kept = chain.transition // self.thin - 1
            memcpy(&self.positions_out[kept, chain.index, 0], current.u, dim * sizeof(double))
            if self.keeps_gradients:
                memcpy(&self.gradients_out[kept, chain.index, 0], current.gradient, dim * sizeof(double))
        if chain.transition < self.betas.shape[0]:
            self.begin_transition(lanes, lane, chain)
        else:
            set_lane_idle(lanes, lane, chain)


cdef void start_trajectory(Lanes *lanes, int lane, Chain *chain) noexcept nogil:
    """Start a forward trajectory from the current point, or a reverse one from the proposal."""
    cdef bint is_forward = chain.reverse_halvings < 0
    cdef PhasePoint *point = &chain.current if is_forward else &chain.proposal
    cdef int halvings = chain.halvings if is_forward else chain.reverse_halvings
    cdef double beta = lanes.beta[lane]
    cdef Py_ssize_t j, dim = lanes.dim, width = lanes.width
    for j in range(dim):
        lanes.u[j * width + lane] = point.u[j]
        lanes.gradient[j * width + lane] = point.gradient[j]
        lanes.momentum[j * width + lane] = point.momentum[j]
    lanes.step[lane] = (chain.step if is_forward else -chain.step) / (1 << halvings)
    chain.steps_left = chain.steps << halvings
    chain.min_energy = chain.max_energy = 0.5 * (
        dot(point.momentum, point.momentum, dim) + (1 - beta) * dot(point.u, point.u, dim)
    ) - beta * point.value


cdef void copy_from_lane(const Lanes *lanes, int lane, PhasePoint *point) noexcept nogil:
    cdef Py_ssize_t j, width = lanes.width
    for j in range(lanes.dim):
        point.u[j] = lanes.u[j * width + lane]
        point.gradient[j] = lanes.gradient[j * width + lane]
        point.momentum[j] = lanes.momentum[j * width + lane]
    point.value = lanes.value[lane]


cdef void set_lane_idle(Lanes *lanes, int lane, const Chain *chain) noexcept nogil:
    """Make a lane idle. It is still evaluated, so it holds its chain's current point."""
    cdef Py_ssize_t j
    for j in range(lanes.dim):
        lanes.u[j * lanes.width + lane] = chain.current.u[j]
    lanes.step[lane] = lanes.beta[lane] = 0


cdef vectorised begin_step(Lanes *lanes) noexcept nogil:
    specialise(kick_and_drift, lanes.width, lanes[0], lanes.u, lanes.momentum, lanes.gradient)


cdef vectorised end_step(Lanes *lanes) noexcept nogil:
    specialise(
        kick_and_measure, lanes.width, lanes[0], lanes.u, lanes.momentum, lanes.gradient, lanes.squares
    )


cdef inline double compute_half_kick(double step, double beta, double u, double gradient) noexcept nogil:
    return 0.5 * step * (beta * gradient - (1 - beta) * u)


cdef inline void kick_and_drift(
    int width, Lanes lanes, unaliased u, unaliased momentum, const double *gradient
) noexcept nogil:
    cdef Py_ssize_t j, lane, index
    for j in range(lanes.dim):
        for lane in range(width):
            index = j * width + lane
            momentum[index] += compute_half_kick(
                lanes.step[lane], lanes.beta[lane], u[index], gradient[index]
            )
            # An idle lane's momentum may be NaN.
            u[index] += lanes.step[lane] * (momentum[index] if lanes.step[lane] != 0 else 0)


cdef inline void kick_and_measure(
    int width, Lanes lanes, const double *u, unaliased momentum, const double *gradient, unaliased squares
) noexcept nogil:
    cdef Py_ssize_t j, lane, index
    for lane in range(width):
        squares[lane] = 0
    for j in range(lanes.dim):
        for lane in range(width):
            index = j * width + lane
            momentum[index] += compute_half_kick(
                lanes.step[lane], lanes.beta[lane], u[index], gradient[index]
            )
            squares[lane] += momentum[index] * momentum[index] + (1 - lanes.beta[lane]) * u[index] * u[index]
