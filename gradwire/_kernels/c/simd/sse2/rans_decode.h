/* What decoding rANS eight lanes to a vector needs of SSE2. */

#include "../../vectors.h"

INLINE u16x8 high_product(u16x8 a, u16x8 b) {
    return (u16x8)_mm_mulhi_epu16((__m128i)a, (__m128i)b);
}

/* A bit for each of sixteen lanes, which are all ones or zero. */
INLINE unsigned lane_mask(u16x8 front, u16x8 back) {
    return (unsigned)_mm_movemask_epi8(_mm_packs_epi16((__m128i)front, (__m128i)back));
}

#include "../rans_decode_128.h"
