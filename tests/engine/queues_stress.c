/* Threads stand for processes, so that ThreadSanitizer sees both sides of each queue. */
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "queues.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))
enum { CAPACITY = 32, WRITERS = 3, WORDS = 400000, DEAD = 99 };

static _Alignas(LINE) char memory[CAPACITY * LINE];
static uint64_t claims[CAPACITY], head, consumed;

/* Payload that is made to look like the stamp which its line will need in the next lap. */
static uint32_t decoy(const ring *r, size_t offset) { return (uint32_t)(r->position + offset / LINE + CAPACITY + 1); }

static void *write_ring(void *unused)
{
    ring r = ring_view(memory, &consumed, CAPACITY);
    unsigned seed = 1;
    for (uint32_t sent = 0; sent < WORDS;) {
        size_t length = 4 * (1 + rand_r(&seed) % 120);
        uint32_t *words = (uint32_t *)ring_reserve(&r, &length);
        if (!words) {
            sched_yield();
            continue;
        }
        for (size_t i = 1; i < length / 4; i++) words[i] = decoy(&r, 8 + 4 * i);
        words[0] = sent;
        sent += length / 4;
        ring_publish(&r, length, 0);
    }
    return unused;
}

static void stress_ring(void)
{
    pthread_t writer;
    ring r = ring_view(memory, &consumed, CAPACITY);
    pthread_create(&writer, NULL, write_ring, NULL);
    for (uint32_t received = 0; received < WORDS;) {
        size_t length, padding;
        if (!ring_ready(&r)) {
            sched_yield();
            continue;
        }
        uint32_t *words = (uint32_t *)ring_peek(&r, &length, &padding);
        CHECK(length > 0 && length <= 480 && words[0] == received);
        for (size_t i = 1; i < length / 4; i++) CHECK(words[i] == decoy(&r, 8 + 4 * i));
        received += length / 4;
        ring_consume(&r, length);
    }
    pthread_join(writer, NULL);
}

static void *write_inbox(void *number)
{
    inbox q = inbox_view(memory, claims, &head, &consumed, CAPACITY);
    uint32_t me = (uint32_t)(uintptr_t)number;
    unsigned seed = me;
    for (uint32_t sent = 0; sent < WORDS;) {
        size_t length = 4 * (3 + rand_r(&seed) % 120);
        int dies = rand_r(&seed) % 50 == 0;
        uint32_t *words = (uint32_t *)inbox_reserve(&q, dies ? DEAD : me, &length);
        if (!words) sched_yield();
        if (!words || dies) continue;
        words[0] = me;
        words[1] = length / 4;
        for (size_t i = 2; i < length / 4; i++) words[i] = sent++;
        inbox_publish(&q);
    }
    return NULL;
}

static void stress_inbox(void)
{
    pthread_t writers[WRITERS];
    uint32_t received[WRITERS + 1] = {0}, done = 0, skipped = 0;
    inbox q = inbox_view(memory, claims, &head, &consumed, CAPACITY);
    for (uintptr_t i = 0; i < WRITERS; i++) pthread_create(&writers[i], NULL, write_inbox, (void *)(i + 1));
    while (done < WRITERS) {
        if (inbox_writer(&q) == DEAD) {
            inbox_consume(&q);
            skipped++;
        } else if (inbox_ready(&q)) {
            uint32_t *words = (uint32_t *)inbox_peek(&q);
            CHECK(words[0] >= 1 && words[0] <= WRITERS);
            for (size_t i = 2; i < words[1]; i++) CHECK(words[i] == received[words[0]]++);
            done += received[words[0]] >= WORDS;
            inbox_consume(&q);
        } else {
            sched_yield();
        }
    }
    for (int i = 0; i < WRITERS; i++) pthread_join(writers[i], NULL);
    CHECK(skipped > 100);
}

int main(int count, char **arguments)
{
    (count > 1 && !strcmp(arguments[1], "ring") ? stress_ring : stress_inbox)();
    return 0;
}
