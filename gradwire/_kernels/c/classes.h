/* The classes of the `exponent` encoding, counted over a chunk of keys.
 *
 * One vector comparison for each bound counts a class's members in each word of 64 keys. With those
 * counts, turning a position into a member's number, or back, needs a look at only one word.
 */
#ifndef GW_CLASSES_H
#define GW_CLASSES_H

#include "steps.h"

#define HOOKS classes.h
#include "simd/hooks.h"

enum { WORDS = 64, CHUNK = 64 * WORDS };

/* Each byte becomes the count of its set bits. */
INLINE uint64_t bits_by_byte(uint64_t x) {
    x -= x >> 1 & 0x5555555555555555;
    x = (x & 0x3333333333333333) + (x >> 2 & 0x3333333333333333);
    return (x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F;
}

static const uint64_t EACH_BYTE = 0x0101010101010101;

INLINE uint32_t count_set(uint64_t x) {
#if defined(__x86_64__) && !defined(__POPCNT__)
    /* The built-in would be a call. */
    return (uint32_t)(bits_by_byte(x) * EACH_BYTE >> 56);
#else
    return (uint32_t)__builtin_popcountll(x);
#endif
}

/* Class k has the keys from `lowest[k]` to `highest[k]`. `before` counts its members ahead of each
 * word of the chunk, from the start of the range; the last item, to the end of the chunk. */
typedef struct {
    size_t classes;
    uint8_t lowest[GW_MOST_CLASSES], highest[GW_MOST_CLASSES];
    const uint8_t *keys;
    uint32_t before[GW_MOST_CLASSES][WORDS + 1];
} members;

/* Gives whether the bounds are as the spec requires. */
INLINE bool start_members(bytes_in bounds, members *m) {
    if (bounds.n >= GW_MOST_CLASSES) return false;
    m->classes = bounds.n + 1;
    for (size_t k = 0; k < m->classes; k++) {
        m->lowest[k] = k ? bounds.data[k - 1] : 0, m->highest[k] = 255, m->before[k][WORDS] = 0;
        if (k && m->lowest[k] <= m->lowest[k - 1]) return false;
        if (k) m->highest[k - 1] = m->lowest[k] - 1;
    }
    return true;
}

/* Memory that is wanted next. It is asked for a little at a time, so that it comes during the
 * arithmetic, and no request waits for another. */
typedef struct {
    uintptr_t next;
    size_t step;
} read_ahead;

INLINE read_ahead read_in_steps(const void *after, size_t bytes, size_t steps) {
    return (read_ahead){(uintptr_t)after, (bytes / steps + 63) / 64 * 64};
}

INLINE void read_on(read_ahead *r) {
    prefetch((const void *)r->next, 0, r->step), r->next += r->step;
}

/* Moves on to the next `n` keys, which zeros must pad to whole words. It reads on for each class.
 */
NOT_INLINE void next_members(const uint8_t *keys, size_t n, members *m, read_ahead *ahead) {
    const size_t words = (n + 63) / 64;
    /* Ahead of each word, the keys of this class or any later; and those of any later. */
    uint32_t rows[2][WORDS + 1] = {{0}};
    m->keys = keys;
    for (size_t k = m->classes; k--;) {
        uint32_t *restrict own = rows[k % 2], *restrict later = rows[!(k % 2)], seen = 0;
        const uint8_t bound = m->lowest[k];
        read_on(ahead);
        if (!k) {
            for (uint32_t w = 0; w <= WORDS; w++) own[w] = MIN(64 * w, (uint32_t)n);
        } else if (words == WORDS) {
            UNROLL for (size_t w = 0; w < WORDS; w++) own[w + 1] = seen +=
                simd_count_from(keys + 64 * w, bound);
        } else {
            for (size_t w = 0; w < WORDS; w++)
                own[w + 1] = seen += w < words ? simd_count_from(keys + 64 * w, bound) : 0;
        }
        const uint32_t earlier = m->before[k][WORDS];
        for (size_t w = 0; w <= WORDS; w++) m->before[k][w] = earlier + own[w] - later[w];
    }
}

/* A bit for each member in that word, and in class 0 for any padding too. */
INLINE uint64_t mask_of(const members *m, size_t k, size_t w) {
    return simd_between(m->keys + 64 * w, m->lowest[k], m->highest[k]);
}

#endif
