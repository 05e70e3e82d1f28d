/* AVX2 has no unsigned comparison, so a minimum and a mean stand in for it. */

INLINE uint32_t half_between(const uint8_t *bytes, uint8_t low, uint8_t high) {
    const __m256i x =
        _mm256_sub_epi8(_mm256_loadu_si256((const void *)bytes), _mm256_set1_epi8((char)low));
    const __m256i capped = _mm256_min_epu8(x, _mm256_set1_epi8((char)(high - low)));
    return (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(x, capped));
}

INLINE uint64_t simd_between(const uint8_t *bytes, uint8_t low, uint8_t high) {
    return half_between(bytes, low, high) | (uint64_t)half_between(bytes + 32, low, high) << 32;
}

/* The mean of a byte and 255 - bound, rounded up, has its top bit set from the bound on. */
INLINE uint32_t simd_count_from(const uint8_t *bytes, uint8_t bound) {
    const __m256i rest = _mm256_set1_epi8((char)~bound);
    uint32_t count = 0;
    UNROLL for (int at = 0; at < 64; at += 32) {
        const __m256i mean = _mm256_avg_epu8(_mm256_loadu_si256((const void *)(bytes + at)), rest);
        count += (uint32_t)__builtin_popcount((uint32_t)_mm256_movemask_epi8(mean));
    }
    return count;
}
