/* What Cython cannot say: atomics on shared words, CPU hints, and a choice of instruction set. */
#ifndef PYRTE_INTRINSICS_H
#define PYRTE_INTRINSICS_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define ATOMIC(word) ((_Atomic __typeof__(*(word)) *)(word))
#define shared_load(word) atomic_load(ATOMIC(word))
#define shared_store(word, value) atomic_store(ATOMIC(word), value)
#define shared_exchange(word, value) atomic_exchange(ATOMIC(word), value)
#define shared_add(word, value) atomic_fetch_add(ATOMIC(word), value)
#define shared_fence() atomic_thread_fence(memory_order_seq_cst)

static inline int shared_replace(uint64_t *word, uint64_t expected, uint64_t value)
{
    return atomic_compare_exchange_strong((_Atomic uint64_t *)word, &expected, value);
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* The reduction loops of kernels.pxi, compiled a second time for AVX2 and chosen when called. */
static void pyrte_combine(int, int, char *, const char *, const char *, size_t);

#if defined(__x86_64__)
__attribute__((target("avx2"), flatten)) static void combine_avx2(
    int op, int element, char *out, const char *left, const char *right, size_t size)
{
    pyrte_combine(op, element, out, left, right, size);
}
#define combine_vectorised (__builtin_cpu_supports("avx2") ? combine_avx2 : pyrte_combine)
#else
#define combine_vectorised pyrte_combine
#endif

#endif
