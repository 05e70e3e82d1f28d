/* NEON has no mask of bits: each byte that passes keeps its own, and pairwise sums gather those. */

INLINE uint64_t simd_between(const uint8_t *bytes, uint8_t low, uint8_t high) {
    const uint8x16_t bits = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    uint8x16_t x[4];
    UNROLL for (int v = 0; v < 4; v++) {
        const uint8x16_t above = vsubq_u8(vld1q_u8(bytes + 16 * v), vdupq_n_u8(low));
        x[v] = vandq_u8(vcleq_u8(above, vdupq_n_u8((uint8_t)(high - low))), bits);
    }
    const uint8x16_t sums = vpaddq_u8(vpaddq_u8(x[0], x[1]), vpaddq_u8(x[2], x[3]));
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}

INLINE uint32_t simd_count_from(const uint8_t *bytes, uint8_t bound) {
    uint8x16_t counts = vdupq_n_u8(0);
    UNROLL for (int at = 0; at < 64; at += 16) counts =
        vsubq_u8(counts, vcgeq_u8(vld1q_u8(bytes + at), vdupq_n_u8(bound)));
    return vaddvq_u8(counts);
}
