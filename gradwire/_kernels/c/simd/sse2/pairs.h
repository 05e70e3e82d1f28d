/* The multiply-add of 16-bit integers. */

enum { HAS_SIMD_ADD_PAIRS = true };

INLINE pair_vector simd_add_pairs(pair_vector sum, pair_vector x, pair_vector y) {
#if defined(__AVX__)
    return sum + (pair_vector)_mm_madd_epi16((__m128i)x, (__m128i)y);
#else
    /* Given intrinsics, compilers keep several products at once, and then sums in memory. */
    __asm__("pmaddwd %2, %1\n\tpaddd %1, %0" : "+x"(sum), "+x"(x) : "x"(y));
    return sum;
#endif
}
