/* The multiply-add of 16-bit integers. */

enum { HAS_SIMD_ADD_PAIRS = true };

INLINE pair_vector simd_add_pairs(pair_vector sum, pair_vector x, pair_vector y) {
    return sum + (pair_vector)_mm256_madd_epi16((__m256i)x, (__m256i)y);
}
