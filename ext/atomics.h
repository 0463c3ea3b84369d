/* Atomic access to words that Cython declares as plain ones. */
#ifndef PYRTE_ATOMICS_H
#define PYRTE_ATOMICS_H

#include <stdatomic.h>
#include <stdint.h>

#define ATOMIC(word) ((_Atomic __typeof__(*(word)) *)(word))
#define shared_load(word) atomic_load(ATOMIC(word))
#define shared_store(word, value) atomic_store(ATOMIC(word), value)
#define shared_publish(word, value) atomic_store_explicit(ATOMIC(word), value, memory_order_release)
#define shared_exchange(word, value) atomic_exchange(ATOMIC(word), value)
#define shared_add(word, value) atomic_fetch_add(ATOMIC(word), value)
#define shared_or(word, value) atomic_fetch_or(ATOMIC(word), value)
#define shared_and(word, value) atomic_fetch_and(ATOMIC(word), value)
#define shared_fence() atomic_thread_fence(memory_order_seq_cst)

#define shared_replace(word, expected, value) \
    atomic_compare_exchange_strong(ATOMIC(word), &(__typeof__(*(word))){expected}, value)

#endif
