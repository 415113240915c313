/* Runs a list of ops on torch's OpenMP threads, with one fork for the whole list. */
#include <sched.h>
#include <stdlib.h>
#ifdef _OPENMP
#include <omp.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "core.h"

typedef struct {
    void (*op)(const void *arguments, Team team);
    i64 arguments[31];
} Call;

static _Thread_local void *scratch_memory;
static _Thread_local i64 scratch_bytes;
static _Thread_local int out_of_memory;

void *scratch(i64 bytes) {
    if (bytes > scratch_bytes) {
        free(scratch_memory);
        scratch_memory = aligned_alloc(64, CEIL_DIV(bytes, 64) * 64);
        scratch_bytes = scratch_memory ? bytes : 0;
        out_of_memory |= !scratch_memory;
    }
    return scratch_memory;
}

/* OpenMP's own barrier makes a system call, which costs more than many ops of a decode step. */
static void barrier(_Atomic i64 *arrived, i64 target) {
    atomic_fetch_add(arrived, 1);
    for (i64 spins = 0; atomic_load(arrived) < target; spins++) {
        if (spins > 500) sched_yield(); /* a teammate may be waiting for this core */
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
}

/* Returns non-zero if a thread could not get its working memory. */
int run(const Call *calls, i64 count, i64 threads) {
    _Alignas(64) _Atomic i64 arrived = 0;
    _Alignas(64) _Atomic i64 claimed[2] = {0, 0}; /* of this op, and of the next */
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        Team team = {.size = 1};
#ifdef _OPENMP
        team.rank = omp_get_thread_num(), team.size = omp_get_num_threads();
#endif
        out_of_memory = 0;
        for (i64 i = 0; i < count; i++) {
            if (i) barrier(&arrived, i * team.size);
            team.claimed = claimed + i % 2;
            if (!team.rank) atomic_store_explicit(claimed + (i + 1) % 2, 0, memory_order_relaxed);
            calls[i].op(calls[i].arguments, team);
        }
        failed |= out_of_memory;
    }
    return failed;
}

int panel_rows(void) { return PANEL; }

/* The best build that this processor runs: 0 portable, 1 AVX2, 2 AVX-512, 3 that with bfloat16, 4 AMX. */
int best_isa(void) {
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    unsigned a, b, c, d;
    if (!(HAS("avx2") && HAS("fma") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C))) return 0;
    if (!(HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) return 1;
    if (!(HAS("avx512vbmi") && HAS("avx512vnni") && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1))) return 2;
#if defined(__linux__) /* where a process must ask for the matrix unit's registers */
    const int request_permission = 0x1023, tile_data = 18;
    if (__get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 1) && !syscall(SYS_arch_prctl, request_permission, tile_data)) return 4;
#endif
    return 3;
#else
    return 0;
#endif
}
