/* The two lock-free queues that carry a byte stream between processes of one node.
 *
 * Both live in zero-filled shared memory and need no initialisation, so a sender can write to a rank
 * that has not started yet. The structs below are private views of that memory. Positions count
 * cache lines and never wrap; a record never crosses the end of its queue. */
#ifndef PYRTE_QUEUES_H
#define PYRTE_QUEUES_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define LINE 64

static inline uint64_t lines_for(size_t bytes) { return (bytes + LINE - 1) / LINE; }
static inline uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* ---- Ring: one writer, one reader. The flag shares a cache line with the start of the payload. ---- */

typedef struct {
    _Atomic uint32_t stamp; /* position + 1 once the record is whole */
    uint16_t length;
    uint16_t padding; /* how much of the length comes before the bytes that count */
} ring_record;

#define RING_PREFIX sizeof(ring_record)

typedef struct {
    char *lines;
    _Atomic uint64_t *consumed; /* shared: the reader's position */
    uint64_t capacity;          /* lines, a power of two */
    uint64_t position;
    uint64_t consumed_seen; /* spares the writer a cache miss per record */
} ring;

static inline ring ring_view(char *lines, void *consumed, uint64_t capacity)
{
    return (ring){lines, (_Atomic uint64_t *)consumed, capacity, 0, 0};
}

static inline ring_record *ring_at(const ring *r, uint64_t position)
{
    return (ring_record *)(r->lines + (position & (r->capacity - 1)) * LINE);
}

/* Room for up to *length bytes (below 64 KiB), and at least the rest of one line. NULL when the ring is full. */
static inline char *ring_reserve(ring *r, size_t *length)
{
    uint64_t to_end = r->capacity - (r->position & (r->capacity - 1));
    uint64_t lines = least(lines_for(sizeof(ring_record) + *length), to_end);
    if (r->position + lines - r->consumed_seen > r->capacity) {
        /* Pairs with the store in ring_consume. */
        r->consumed_seen = atomic_load_explicit(r->consumed, memory_order_acquire);
        lines = least(lines, r->consumed_seen + r->capacity - r->position);
        if (!lines) return NULL;
    }
    *length = least(*length, lines * LINE - sizeof(ring_record));
    return (char *)(ring_at(r, r->position) + 1);
}

/* Whether the reader has got as far as `position`. */
static inline int ring_consumed(ring *r, uint64_t position)
{
    if (r->consumed_seen < position) /* pairs with the store in ring_consume */
        r->consumed_seen = atomic_load_explicit(r->consumed, memory_order_acquire);
    return r->consumed_seen >= position;
}

static inline void ring_publish(ring *r, size_t length, size_t padding)
{
    ring_record *record = ring_at(r, r->position);
    uint32_t stamp = (uint32_t)r->position + 1;
    r->position += lines_for(sizeof(ring_record) + length);

    /* Payload from the last lap may look like the next stamp. Clearing that line every time would
     * take it from the reader's cache, so look first. Only this writer ever stores there. */
    ring_record *next = ring_at(r, r->position);
    uint32_t next_stamp = (uint32_t)r->position + 1;
    if (atomic_load_explicit(&next->stamp, memory_order_relaxed) == next_stamp)
        atomic_store_explicit(&next->stamp, ~next_stamp, memory_order_relaxed);

    record->length = (uint16_t)length;
    record->padding = (uint16_t)padding;
    atomic_store_explicit(&record->stamp, stamp, memory_order_release);
}

static inline int ring_ready(const ring *r)
{
    /* Pairs with the last store in ring_publish. */
    return atomic_load_explicit(&ring_at(r, r->position)->stamp, memory_order_acquire) ==
           (uint32_t)r->position + 1;
}

/* The oldest record. Call only when ring_ready. */
static inline char *ring_peek(const ring *r, size_t *length, size_t *padding)
{
    ring_record *record = ring_at(r, r->position);
    *length = record->length;
    *padding = record->padding;
    return (char *)(record + 1);
}

static inline void ring_consume(ring *r, size_t length)
{
    r->position += lines_for(sizeof(ring_record) + length);
    atomic_store_explicit(r->consumed, r->position, memory_order_release);
}

/* ---- Inbox: many writers, one reader. ----
 *
 * One compare-and-swap on a claim word takes the lines and names their writer. So whenever a writer
 * dies, the others can move the head past it, and the reader can skip what it left half written.
 * A claim word is  owner:32 | lap:19 | ready:1 | lines:12.  The lap makes a stale writer's swap fail. */

#define CLAIM_LINES 0xfffu
#define CLAIM_READY 0x1000u

typedef struct {
    char *lines;
    _Atomic uint64_t *claims; /* one per line */
    _Atomic uint64_t *head;
    _Atomic uint64_t *consumed;
    uint64_t capacity;
    uint64_t position; /* the reader's next record, or a writer's latest */
    uint64_t consumed_seen;
    uint64_t claim;
} inbox;

static inline inbox inbox_view(char *lines, void *claims, void *head, void *consumed, uint64_t capacity)
{
    return (inbox){lines, (_Atomic uint64_t *)claims, (_Atomic uint64_t *)head,
                   (_Atomic uint64_t *)consumed, capacity, 0, 0, 0};
}

static inline _Atomic uint64_t *inbox_word(const inbox *q, uint64_t position)
{
    return &q->claims[position & (q->capacity - 1)];
}

static inline void inbox_pass(inbox *q, uint64_t head, uint64_t claim)
{
    atomic_compare_exchange_strong(q->head, &head, head + (claim & CLAIM_LINES));
}

/* Room for up to *length bytes, and at least one line. NULL when the inbox is full. */
static inline char *inbox_reserve(inbox *q, uint32_t owner, size_t *length)
{
    for (;;) {
        uint64_t head = atomic_load(q->head);
        uint64_t index = head & (q->capacity - 1);
        uint64_t lines = least(least(lines_for(*length), CLAIM_LINES), q->capacity - index);
        if (head + lines - q->consumed_seen > q->capacity)
            q->consumed_seen = atomic_load(q->consumed); /* pairs with the store in inbox_consume */
        uint64_t word = atomic_load(&q->claims[index]);
        if (atomic_load(q->head) != head) continue;
        if (head - q->consumed_seen >= q->capacity) return NULL;
        if (word & CLAIM_LINES) {
            inbox_pass(q, head, word);
            continue;
        }
        lines = least(lines, q->consumed_seen + q->capacity - head);
        uint64_t claim = (uint64_t)owner << 32 | (word & 0xffffe000u) | lines;
        if (!atomic_compare_exchange_strong(&q->claims[index], &word, claim)) continue;
        inbox_pass(q, head, claim);
        q->position = head;
        q->claim = claim;
        *length = least(*length, lines * LINE);
        return q->lines + index * LINE;
    }
}

static inline void inbox_publish(inbox *q)
{
    atomic_store_explicit(inbox_word(q, q->position), q->claim | CLAIM_READY, memory_order_release);
}

/* Whether the reader has got as far as `position`. */
static inline int inbox_consumed(inbox *q, uint64_t position)
{
    if (q->consumed_seen < position)
        q->consumed_seen = atomic_load(q->consumed); /* pairs with the store in inbox_consume */
    return q->consumed_seen >= position;
}

/* Whether the reader has consumed this writer's latest record. */
static inline int inbox_delivered(inbox *q) { return inbox_consumed(q, q->position + 1); }

static inline uint64_t inbox_oldest(const inbox *q)
{
    /* Pairs with the store in inbox_publish. */
    return atomic_load_explicit(inbox_word(q, q->position), memory_order_acquire);
}

static inline int inbox_ready(const inbox *q) { return (inbox_oldest(q) & CLAIM_READY) != 0; }

/* The owner of the oldest record while that is unfinished, otherwise 0. */
static inline uint32_t inbox_writer(const inbox *q)
{
    uint64_t word = inbox_oldest(q);
    return word & CLAIM_READY ? 0 : (uint32_t)(word >> 32);
}

static inline char *inbox_peek(const inbox *q) { return q->lines + (q->position & (q->capacity - 1)) * LINE; }

/* Drop the oldest record: a ready one, or one whose writer is dead. */
static inline void inbox_consume(inbox *q)
{
    uint64_t word = inbox_oldest(q);
    if (!(word & CLAIM_READY)) inbox_pass(q, q->position, word);
    atomic_store_explicit(inbox_word(q, q->position), (word + 0x2000u) & 0xffffe000u, memory_order_relaxed);
    q->position += word & CLAIM_LINES;
    atomic_store_explicit(q->consumed, q->position, memory_order_release);
}

#endif
