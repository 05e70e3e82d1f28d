/* The multiply-add of 16-bit integers. */

enum { HAS_SIMD_ADD_PAIRS = true };

INLINE pair_vector simd_add_pairs(pair_vector sum, pair_vector x, pair_vector y) {
    /* Callers use each y for several x, so taking it apart costs little. */
    const int16x4_t first = vmovn_s32((int32x4_t)y), second = vshrn_n_s32((int32x4_t)y, 16);
    const int32x4_t half = vmlal_laneq_s16((int32x4_t)sum, first, (int16x8_t)x, 0);
    return (pair_vector)vmlal_laneq_s16(half, second, (int16x8_t)x, 1);
}
