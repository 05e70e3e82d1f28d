/* The mean of a byte and 255 - bound, rounded up, has its top bit set from the bound on. */

INLINE uint64_t simd_at_least(const uint8_t *bytes, uint8_t bound) {
    const __m256i rest = _mm256_set1_epi8((char)~bound);
    const __m256i low = _mm256_avg_epu8(_mm256_loadu_si256((const void *)bytes), rest);
    const __m256i high = _mm256_avg_epu8(_mm256_loadu_si256((const void *)(bytes + 32)), rest);
    return (uint32_t)_mm256_movemask_epi8(low) | (uint64_t)_mm256_movemask_epi8(high) << 32;
}
