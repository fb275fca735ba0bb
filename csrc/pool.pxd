cdef extern from "<stdatomic.h>" nogil:
    ctypedef long long atomic_llong


cdef class Job:
    # Subclasses override run and, if they have results to combine, finish.
    cdef double *shared  # shared_size uninitialised doubles, 64-byte aligned, valid in run and finish

    cdef double *caller_scratch
    cdef Py_ssize_t tasks, scratch_size
    cdef atomic_llong next_task, cancelled
    cdef bint checks_signals
    cdef double next_signal_check
    cdef object error

    # Do one task, on any thread. scratch is scratch_size uninitialised doubles, 64-byte aligned and
    # private to the thread. An exception cancels the job and reaches the caller of execute.
    cdef int run(self, Py_ssize_t task, double *scratch) except -1 nogil

    # Called once on the calling thread, after every task has run.
    cdef int finish(self) except -1

    # A long task polls this, and returns if the result is true. It also checks for signals such as Ctrl-C.
    cdef int should_stop(self, double *scratch) except -1 nogil

    # Run tasks 0 .. tasks - 1 on at most `threads` threads (0: as many as the CPU affinity allows). The job
    # is `units` of work. seconds_per_unit[0] holds the last measured time per unit (0: unknown), which
    # decides whether to use worker threads, and is updated.
    cdef int execute(
        self, Py_ssize_t tasks, Py_ssize_t shared_size, Py_ssize_t scratch_size,
        int threads, double units, double *seconds_per_unit,
    ) except -1


# Convert a public threads= argument to the form that execute takes.
cpdef int check_thread_limit(object threads) except -1
