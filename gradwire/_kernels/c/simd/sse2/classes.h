/* SSE2 has no unsigned comparison, but a saturating subtraction gives zero where one would hold. */

INLINE __m128i sixteen_between(const uint8_t *bytes, uint8_t low, uint8_t high) {
    const __m128i x = _mm_sub_epi8(_mm_loadu_si128((const void *)bytes), _mm_set1_epi8((char)low));
    return _mm_cmpeq_epi8(_mm_subs_epu8(x, _mm_set1_epi8((char)(high - low))), _mm_setzero_si128());
}

INLINE uint64_t simd_between(const uint8_t *bytes, uint8_t low, uint8_t high) {
    uint64_t mask = 0;
    UNROLL for (int at = 0; at < 64; at += 16) mask |=
        (uint64_t)_mm_movemask_epi8(sixteen_between(bytes + at, low, high)) << at;
    return mask;
}

INLINE uint32_t simd_count_from(const uint8_t *bytes, uint8_t bound) {
    const __m128i zero = _mm_setzero_si128(), least = _mm_set1_epi8((char)bound);
    __m128i counts = zero;
    UNROLL for (int at = 0; at < 64; at += 16) {
        const __m128i short_by = _mm_subs_epu8(least, _mm_loadu_si128((const void *)(bytes + at)));
        counts = _mm_sub_epi8(counts, _mm_cmpeq_epi8(short_by, zero));
    }
    counts = _mm_sad_epu8(counts, zero);
    return (uint32_t)(_mm_cvtsi128_si32(counts) + _mm_extract_epi16(counts, 4));
}
