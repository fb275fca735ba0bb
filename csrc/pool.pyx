"""A persistent pool of threads that share the tasks of one job with its caller.

The caller starts on the tasks at once and only offers them to the workers, so it never waits for a worker to
start. Timings decide which thread runs a task, never the task's content, so they cannot change a result. One
job at a time uses the pool; a concurrent job from another Python thread runs on that thread.
"""

import os
import threading
from contextlib import suppress

import numpy as np

from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from libc.math cimport INFINITY

from fastelbo._native.arguments cimport check_positive_integer
from fastelbo._native.simd cimport pad_size


cdef extern from "<stdatomic.h>" nogil:
    long long atomic_load(atomic_llong *)
    void atomic_store(atomic_llong *, long long)
    long long atomic_exchange(atomic_llong *, long long)
    long long atomic_fetch_add(atomic_llong *, long long)
    bint atomic_compare_exchange_strong(atomic_llong *, long long *, long long)

cdef extern from "threads.h" nogil:
    double read_clock "fe_seconds"()
    void yield_core "fe_yield"()
    void sleep_briefly "fe_sleep_briefly"()
    const bint REUSES_MEMORY "FE_REUSES_MEMORY"
    int last_thread_limit "fe_last_thread_limit"  # one for each thread

cdef enum:
    MAX_THREADS = 64
    MAX_CACHED_ELEMENTS = 1 << 25  # 256 MB

cdef enum WorkerState:
    SPINNING, SLEEPING, OFFERED, WORKING

# In a shorter job, reading the clock and releasing the GIL are significant.
cdef double MIN_TIMED_SECONDS = 3e-6
cdef double MIN_PARALLEL_SECONDS = 10e-6  # dispatch to a spinning worker and the join take about 2 us
cdef double MIN_WAKE_SECONDS = 100e-6  # waking a sleeping worker takes tens of microseconds
cdef double SPIN_SECONDS = 200e-6  # covers the Python code between the calls of a loop
cdef double TIME_SLICE_SECONDS = 4e-3  # how long the system may leave a runnable thread waiting
cdef double SIGNAL_INTERVAL_SECONDS = 0.05
cdef double AFFINITY_INTERVAL_SECONDS = 0.05

cdef struct Worker:
    atomic_llong state
    void *job
    double *scratch
    PyThread_type_lock wake_lock
    char padding[96]  # no two workers' states share a cache line

# All but the workers' own fields are guarded by the GIL.
cdef Worker[MAX_THREADS] workers
cdef int started_count = 0
cdef bint pool_in_use = False
cdef double last_job_end = -INFINITY, contended_until = -INFINITY, core_count_expiry = -INFINITY
cdef int core_count = 1
cdef AlignedBuffer cached_buffer = None


cdef class AlignedBuffer:
    """An aligned allocation. The last one is cached, since page faults cost as much as a cheap model."""

    cdef double[::1] allocation
    cdef double *start
    cdef Py_ssize_t size

    def __cinit__(self, Py_ssize_t size):
        self.allocation = np.empty(size + 8)  # NumPy requests huge pages, which cause fewer page faults
        self.start = <double *>((<size_t>&self.allocation[0] + 63) & ~<size_t>63)
        self.size = size


cdef class Job:
    """Tasks that may run in any order, on any threads. See pool.pxd."""

    cdef int run(self, Py_ssize_t task, double *scratch) except -1 nogil:
        raise NotImplementedError

    cdef int finish(self) except -1:
        return 0

    cdef int should_stop(self, double *scratch) except -1 nogil:
        if self.checks_signals and scratch == self.caller_scratch and read_clock() > self.next_signal_check:
            check_signals(self)
        return atomic_load(&self.cancelled)

    cdef int execute(
        self, Py_ssize_t tasks, Py_ssize_t shared_size, Py_ssize_t scratch_size,
        int threads, double units, double *seconds_per_unit,
    ) except -1:
        global cached_buffer
        cdef double expected_seconds = seconds_per_unit[0] * units if seconds_per_unit[0] > 0 else INFINITY
        cdef bint is_short = expected_seconds < MIN_TIMED_SECONDS
        cdef double start = 0 if is_short else read_clock(), serial_seconds
        cdef int worker_count = 0 if is_short else choose_worker_count(
            tasks, threads, expected_seconds, start
        )
        cdef Py_ssize_t task
        cdef Py_ssize_t size = pad_size(shared_size) + (1 + worker_count) * pad_size(scratch_size)
        cdef AlignedBuffer buffer = cached_buffer
        if buffer is None or buffer.size < size:
            buffer = AlignedBuffer(size)
        cached_buffer = None

        self.shared = buffer.start
        self.caller_scratch = buffer.start + pad_size(shared_size)
        self.scratch_size = pad_size(scratch_size)
        self.tasks = tasks
        self.next_task = 1  # task 0 is the caller's, so it always has a timing
        self.cancelled = False
        self.error = None
        self.checks_signals = expected_seconds > MIN_WAKE_SECONDS
        self.next_signal_check = start + SIGNAL_INTERVAL_SECONDS

        if is_short:
            for task in range(tasks):
                self.run(task, self.caller_scratch)
        elif tasks > 0:
            serial_seconds = run_parallel(self, worker_count) if worker_count else run_serial(self, start)
            seconds_per_unit[0] = serial_seconds / units
        self.finish()
        if REUSES_MEMORY and buffer.size <= MAX_CACHED_ELEMENTS:
            cached_buffer = buffer
        return 0


cpdef int check_thread_limit(object threads) except -1:
    """Check a ``threads`` argument; None becomes 0, which stands for every core that may be used."""
    global last_thread_limit
    last_thread_limit = 0 if threads is None else min(check_positive_integer(threads, "threads"), MAX_THREADS)
    return last_thread_limit


def get_last_thread_limit():
    """Return this thread's last ``threads`` argument, for a Python target that runs jobs itself."""
    return last_thread_limit or None


cdef int check_signals(Job job) except -1 with gil:
    job.next_signal_check = read_clock() + SIGNAL_INTERVAL_SECONDS
    return PyErr_CheckSignals()


cdef int choose_worker_count(Py_ssize_t tasks, int threads, double expected_seconds, double now) except -1:
    global core_count, core_count_expiry, last_job_end
    if tasks < 2 or threads == 1 or pool_in_use or expected_seconds < MIN_PARALLEL_SECONDS:
        return 0
    if expected_seconds < TIME_SLICE_SECONDS and now < contended_until:
        return 0
    if expected_seconds < MIN_WAKE_SECONDS and now > last_job_end + SPIN_SECONDS:
        # If another job follows within SPIN_SECONDS, it wakes the workers.
        last_job_end = now + expected_seconds
        return 0
    if threads == 0:
        if now > core_count_expiry:
            core_count = os.process_cpu_count() or 1
            core_count_expiry = now + AFFINITY_INTERVAL_SECONDS
        threads = min(core_count, MAX_THREADS)
    return <int>min(<double>min(threads, tasks), 2 * expected_seconds / MIN_PARALLEL_SECONDS) - 1


cdef double run_serial(Job job, double start) except -1:
    """Run every task, and return the seconds taken."""
    cdef Py_ssize_t task
    with nogil:
        for task in range(job.tasks):
            job.should_stop(job.caller_scratch)
            job.run(task, job.caller_scratch)
    return read_clock() - start


cdef double run_parallel(Job job, int worker_count) except -1:
    """Run every task in parallel, and return the estimated time for one thread, in seconds."""
    global pool_in_use, last_job_end, contended_until
    cdef Py_ssize_t caller_task_count
    cdef double start, serial_seconds, delay
    cdef int index
    if pool_in_use:  # choose_worker_count may have released the GIL
        return run_serial(job, read_clock())
    pool_in_use = True
    try:
        while started_count < worker_count:
            start_worker()
        with nogil:
            start = read_clock()
            for index in range(worker_count):
                offer_job(&workers[index], job, job.caller_scratch + (1 + index) * job.scratch_size)
            job.run(0, job.caller_scratch)
            caller_task_count = 1 + run_remaining_tasks(job, job.caller_scratch)
            serial_seconds = (read_clock() - start) * job.tasks / caller_task_count
            join_workers(job, worker_count)
    except BaseException:
        atomic_store(&job.cancelled, True)
        job.checks_signals = False
        with nogil:
            join_workers(job, worker_count)
        raise
    finally:
        pool_in_use = False
    if job.error is not None:
        raise job.error

    # A worker was preempted during a task. Short jobs run serially until the delay is amortised.
    last_job_end = read_clock()
    delay = last_job_end - start - serial_seconds
    if delay > SPIN_SECONDS:
        contended_until = last_job_end + 20 * min(delay, 2 * TIME_SLICE_SECONDS)
    return serial_seconds


cdef Py_ssize_t run_remaining_tasks(Job job, double *scratch) except -1 nogil:
    cdef Py_ssize_t task, completed_count = 0
    while not job.should_stop(scratch):
        task = atomic_fetch_add(&job.next_task, 1)
        if task >= job.tasks:
            break
        job.run(task, scratch)
        completed_count += 1
    return completed_count


cdef inline bint change_state(Worker *worker, long long old, long long new) noexcept nogil:
    return atomic_load(&worker.state) == old and atomic_compare_exchange_strong(&worker.state, &old, new)


cdef void offer_job(Worker *worker, Job job, double *scratch) noexcept nogil:
    worker.job = <void *>job
    worker.scratch = scratch
    if atomic_exchange(&worker.state, OFFERED) == SLEEPING:
        PyThread_release_lock(worker.wake_lock)


cdef int join_workers(Job job, int worker_count) except -1 nogil:
    """Withdraw the offers that no worker accepted, and wait for the workers that accepted theirs."""
    cdef double start = read_clock(), waited
    cdef int index
    for index in range(worker_count):
        change_state(&workers[index], OFFERED, SPINNING)
    for index in range(worker_count):
        while atomic_load(&workers[index].state) == WORKING:
            job.should_stop(job.caller_scratch)
            waited = read_clock() - start
            if waited > 5 * SPIN_SECONDS:
                sleep_briefly()
            elif waited > MIN_PARALLEL_SECONDS:
                yield_core()
    return 0


cdef int serve_jobs(Worker *worker) except -1 nogil:
    cdef double idle_since = read_clock(), idle
    while True:
        if change_state(worker, OFFERED, WORKING):
            run_remaining_tasks(<Job>worker.job, worker.scratch)
            atomic_store(&worker.state, SPINNING)
            idle_since = read_clock()
            continue
        idle = read_clock() - idle_since
        if idle > SPIN_SECONDS and change_state(worker, SPINNING, SLEEPING):
            PyThread_acquire_lock(worker.wake_lock, WAIT_LOCK)
            idle_since = read_clock()
        elif idle > MIN_PARALLEL_SECONDS:
            yield_core()


def _run_worker(int index):
    cdef Worker *worker = &workers[index]
    while True:
        try:
            with nogil:
                serve_jobs(worker)
        except BaseException as error:
            (<Job>worker.job).error = error
            atomic_store(&(<Job>worker.job).cancelled, True)
        atomic_store(&worker.state, SPINNING)


cdef int start_worker() except -1:
    global started_count
    cdef int index = started_count
    workers[index].state = SPINNING
    workers[index].wake_lock = PyThread_allocate_lock()
    if workers[index].wake_lock == NULL:
        raise MemoryError
    PyThread_acquire_lock(workers[index].wake_lock, WAIT_LOCK)
    # Count the slot first. If its thread fails to start, its offers are withdrawn, which is harmless; two
    # threads in one slot would race.
    started_count += 1
    with suppress(RuntimeError):
        threading.Thread(target=_run_worker, args=(index,), name=f"fastelbo-{index}", daemon=True).start()
    return 0


def _reset_pool():
    global started_count, pool_in_use, core_count_expiry
    started_count, pool_in_use, core_count_expiry = 0, False, -INFINITY


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool)
