/* Each byte that passes keeps its own bit, and pairwise sums gather those. */

INLINE uint64_t simd_at_least(const uint8_t *bytes, uint8_t bound) {
    const uint8x16_t bits = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    uint8x16_t x[4];
    UNROLL for (int v = 0; v < 4; v++) x[v] =
        vandq_u8(vcgeq_u8(vld1q_u8(bytes + 16 * v), vdupq_n_u8(bound)), bits);
    const uint8x16_t sums = vpaddq_u8(vpaddq_u8(x[0], x[1]), vpaddq_u8(x[2], x[3]));
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}
