/* The classes of the `exponent` encoding, as bit masks over a chunk of keys.
 *
 * A mask takes one vector comparison for each class. Counting its bits then turns a position into a
 * member's number, or back, at a cost that follows the changes and not the elements.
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

/* `before` counts a class's members ahead of each word of its mask, from the start of the range.
 * Its last item counts them to the end of the chunk, and is 0 before the first. */
typedef struct {
    uint64_t masks[GW_MOST_CLASSES][WORDS];
    uint32_t before[GW_MOST_CLASSES][WORDS + 1];
} members;

INLINE void start_members(members *m) {
    for (int k = 0; k < GW_MOST_CLASSES; k++) m->before[k][WORDS] = 0;
}

/* Moves on to the next `n` keys, which can be read in whole words of 64. */
NOT_INLINE void next_members(const uint8_t *keys, size_t n, bytes_in bounds, members *m) {
    const size_t words = (n + 63) / 64;
    uint64_t left[WORDS];
    for (size_t w = 0; w < words; w++) left[w] = ~0ull;
    if (n % 64) left[words - 1] = low_bits(n % 64);
    for (size_t k = 0; k <= bounds.n; k++) {
        uint64_t *restrict masks = m->masks[k];
        uint32_t *restrict before = m->before[k], seen = before[WORDS];
        if (k < bounds.n) {
            const uint8_t bound = bounds.data[k];
            for (size_t w = 0; w < words; w++) {
                const uint64_t later = left[w] & simd_at_least(keys + 64 * w, bound);
                before[w] = seen, seen += count_set(masks[w] = left[w] ^ later), left[w] = later;
            }
        } else {
            for (size_t w = 0; w < words; w++)
                before[w] = seen, seen += count_set(masks[w] = left[w]);
        }
        for (size_t w = words; w <= WORDS; w++) before[w] = seen;
    }
}

#endif
