/* What the rANS encoder and decoder share. */

typedef struct {
} simd_encoder_tables, simd_decoder_tables;

INLINE size_t simd_tokens_at_least(const uint8_t *tokens, size_t n, unsigned least,
                                   uint64_t *mask) {
    if (n < 64) return 0;
    const uint8x16_t bits = (uint8x16_t)vdupq_n_u64(0x8040201008040201u);
    uint8x16_t set[4];
    UNROLL for (int v = 0; v < 4; v++) set[v] =
        vandq_u8(vcgeq_u8(vld1q_u8(tokens + 16 * v), vdupq_n_u8((uint8_t)least)), bits);
    const uint8x16_t fours = vpaddq_u8(vpaddq_u8(set[0], set[1]), vpaddq_u8(set[2], set[3]));
    *mask = vgetq_lane_u64((uint64x2_t)vpaddq_u8(fours, fours), 0);
    return 64;
}
