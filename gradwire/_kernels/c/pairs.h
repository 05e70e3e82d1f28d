/* Sums of products of 16-bit integers, which come two to a lane, as the multiply-add instructions
 * take them. The sums wrap, so any order of summing gives the same bits.
 */
#ifndef GW_PAIRS_H
#define GW_PAIRS_H

#include "kernel.h"

enum { PAIR_LANES = VECTOR_BYTES / 4 };

typedef uint32_t pair_vector __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));
typedef int32_t signed_vector __attribute__((vector_size(VECTOR_BYTES)));

#define HOOKS pairs.h
#include "simd/hooks.h"

INLINE uint32_t pair(uint32_t first, uint32_t second) { return (first & 0xFFFF) | second << 16; }

/* Every lane of x holds the same pair. */
INLINE pair_vector add_pair_vectors(pair_vector sum, pair_vector x, pair_vector y) {
    if (HAS_SIMD_ADD_PAIRS) return simd_add_pairs(sum, x, y);
#define HIGH(v) ((pair_vector)((signed_vector)(v) >> 16))
    return sum + HIGH(x << 16) * HIGH(y << 16) + HIGH(x) * HIGH(y);
#undef HIGH
}

INLINE pair_vector add_pairs(pair_vector sum, uint32_t factor, pair_vector y) {
    return add_pair_vectors(sum, (pair_vector){0} + factor, y);
}

#endif
