/* What decoding rANS eight lanes to a vector needs of NEON. */

#include "../../vectors.h"

INLINE halves gather(const uint32_t *cells, const uint32_t places[8]) {
    const u32x4 front = {cells[places[0]], cells[places[1]], cells[places[2]], cells[places[3]]};
    const u32x4 back = {cells[places[4]], cells[places[5]], cells[places[6]], cells[places[7]]};
    return (halves){(u16x8)vuzp1q_u16((uint16x8_t)front, (uint16x8_t)back),
                    (u16x8)vuzp2q_u16((uint16x8_t)front, (uint16x8_t)back)};
}

INLINE u16x8 high_product(u16x8 a, u16x8 b) {
    const uint32x4_t front = vmull_u16(vget_low_u16((uint16x8_t)a), vget_low_u16((uint16x8_t)b));
    const uint32x4_t back = vmull_high_u16((uint16x8_t)a, (uint16x8_t)b);
    return (u16x8)vuzp2q_u16((uint16x8_t)front, (uint16x8_t)back);
}

/* A bit for each of sixteen lanes, which are all ones or zero. */
INLINE unsigned lane_mask(u16x8 front, u16x8 back) {
    const uint16x8_t bits = {1, 2, 4, 8, 16, 32, 64, 128};
    return vaddvq_u16(((uint16x8_t)front & bits) | ((uint16x8_t)back & bits << 8));
}

#include "../rans_decode_128.h"
