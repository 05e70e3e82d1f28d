/* What decoding rANS eight lanes to a vector needs of SSE2. */

#include "../../vectors.h"

INLINE halves gather(const uint32_t *cells, const uint32_t places[8]) {
    __m128i two[4];
    UNROLL for (int i = 0; i < 4; i++) {
        two[i] = _mm_unpacklo_epi16(_mm_cvtsi32_si128((int)cells[places[2 * i]]),
                                    _mm_cvtsi32_si128((int)cells[places[2 * i + 1]]));
        /* Or Clang finds a longer way to the same order. */
        __asm__("" : "+x"(two[i]));
    }
    const __m128i front = _mm_unpacklo_epi32(two[0], two[1]);
    const __m128i back = _mm_unpacklo_epi32(two[2], two[3]);
    return (halves){(u16x8)_mm_unpacklo_epi64(front, back), (u16x8)_mm_unpackhi_epi64(front, back)};
}

INLINE u16x8 high_product(u16x8 a, u16x8 b) {
    return (u16x8)_mm_mulhi_epu16((__m128i)a, (__m128i)b);
}

/* A bit for each of sixteen lanes, which are all ones or zero. */
INLINE unsigned lane_mask(u16x8 front, u16x8 back) {
    return (unsigned)_mm_movemask_epi8(_mm_packs_epi16((__m128i)front, (__m128i)back));
}

#include "../rans_decode_128.h"
