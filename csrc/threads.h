/* What the thread pool needs from the platform and the C compiler. */
#ifndef FASTELBO_THREADS_H
#define FASTELBO_THREADS_H

static _Thread_local int fe_last_thread_limit;

/* AddressSanitizer can see an overrun of a job's memory only if that is allocated afresh. */
#ifdef __SANITIZE_ADDRESS__
#define FE_REUSES_MEMORY 0
#else
#define FE_REUSES_MEMORY 1
#endif

#ifdef _WIN32
#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

static inline double fe_seconds(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
}
static inline void fe_yield(void) { SwitchToThread(); }
static inline void fe_sleep_briefly(void) { Sleep(1); }

#else
#include <sched.h>
#include <time.h>

static inline double fe_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
static inline void fe_yield(void) { sched_yield(); }
static inline void fe_sleep_briefly(void) { nanosleep(&(struct timespec){0, 50000}, NULL); }

#endif
#endif
