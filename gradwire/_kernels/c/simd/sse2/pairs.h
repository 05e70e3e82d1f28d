/* The multiply-add of 16-bit integers. */

enum { HAS_SIMD_ADD_PAIRS = true };

INLINE pair_vector simd_add_pairs(pair_vector sum, pair_vector x, pair_vector y) {
    sum += (pair_vector)_mm_madd_epi16((__m128i)x, (__m128i)y);
    /* Or GCC keeps several products at once, and then a sum in memory. */
    __asm__ volatile("" : "+x"(sum));
    return sum;
}
