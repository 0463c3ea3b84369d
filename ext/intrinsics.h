/* What Cython cannot say: CPU hints, stores that bypass the cache, and a choice of instruction set. */
#ifndef PYRTE_INTRINSICS_H
#define PYRTE_INTRINSICS_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>
#if defined(__x86_64__)
#include <emmintrin.h>
#endif

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Starts to take a cache line from the other CPUs. Without a flag for the whole build, GCC would only read it. */
static inline void prefetch_to_write(const void *address)
{
#if defined(__x86_64__)
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)address));
#else
    __builtin_prefetch(address, 1);
#endif
}

/* For part of a message that is larger than the caches: spares reading the target before overwriting it. */
static inline void copy_past_cache(char *target, const char *source, size_t size)
{
#if defined(__x86_64__)
    size_t done = size < 256 ? 0 : -(uintptr_t)target % 64;
    memcpy(target, source, done);
    for (; size >= 256 && done + 64 <= size; done += 64)
        for (size_t at = done; at < done + 64; at += 16)
            _mm_stream_si128((__m128i *)(target + at), _mm_loadu_si128((const __m128i *)(source + at)));
    _mm_sfence();
    target += done, source += done, size -= done;
#endif
    memcpy(target, source, size);
}

/* The reduction loops of kernels.pxi, compiled again for wider instruction sets, and chosen when called. */
static void pyrte_combine(int, int, char *, const char *, const char *, size_t);

#if defined(__x86_64__)
#define COMBINE_FOR(name, features)                                                      \
    __attribute__((target(features), flatten)) static void name(                         \
        int op, int element, char *out, const char *left, const char *right, size_t size) \
    {                                                                                    \
        pyrte_combine(op, element, out, left, right, size);                              \
    }
COMBINE_FOR(combine_avx2, "avx2")
COMBINE_FOR(combine_avx512, "avx512f,avx512bw,avx512dq,avx512vl")
/* VBMI2 marks the CPUs that do not lower their clock for wide vectors. */
#define combine_vectorised                                  \
    (__builtin_cpu_supports("avx512vbmi2") ? combine_avx512 \
     : __builtin_cpu_supports("avx2")      ? combine_avx2   \
                                           : pyrte_combine)
#else
#define combine_vectorised pyrte_combine
#endif

#endif
