/* What a patch makes of one element: its key, and the step that changes it. */
#ifndef GW_STEPS_H
#define GW_STEPS_H

#include "kernel.h"

enum { KEYS = 256 };

INLINE uint8_t key_of(int size, const void *elements, size_t i) {
    if (size == 1) return (uint8_t)(load(1, elements, i) << 1);
    if (size == 2) return (uint8_t)((uint16_t)load(2, elements, i) >> 7);
    if (size == 4) return (uint8_t)((uint32_t)load(4, elements, i) >> 23);
    return (uint8_t)(load(8, elements, i) >> 55);
}

/* What the `steps` block stores for a change: its zigzag code, less one. */
INLINE uint64_t step_between(int size, uint64_t old, uint64_t new) {
    const int unused = 64 - 8 * size;
    const int64_t difference = (int64_t)((new - old) << unused) >> unused;
    return (((uint64_t)difference << 1 ^ (uint64_t)(difference >> 63)) - 1) & ~0ull >> unused;
}

INLINE uint64_t after_step(int size, uint64_t old, uint64_t step) {
    return old + (uint64_t)unzigzag64((step + 1) & low_bits(8 * (unsigned)size));
}

#endif
