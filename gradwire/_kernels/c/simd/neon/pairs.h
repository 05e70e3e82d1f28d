/* The multiply-add of 16-bit integers. */

enum { HAS_SIMD_ADD_PAIRS = true };

INLINE pair_vector simd_add_pairs(pair_vector sum, pair_vector x, pair_vector y) {
    /* Callers use each y for several x, so taking it apart costs little. */
    const int16x4_t first = vmovn_s32((int32x4_t)y), second = vshrn_n_s32((int32x4_t)y, 16);
    /* Given intrinsics, GCC copies every sum to another register. */
    __asm__("smlal %0.4s, %1.4h, %3.h[0]\n\tsmlal %0.4s, %2.4h, %3.h[1]"
            : "+&w"(sum)
            : "w"(first), "w"(second), "x"(x));
    return sum;
}
