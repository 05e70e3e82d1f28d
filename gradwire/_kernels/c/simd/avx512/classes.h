/* One comparison gives a whole mask. */

INLINE uint64_t simd_between(const uint8_t *bytes, uint8_t low, uint8_t high) {
    const __m512i x = _mm512_sub_epi8(_mm512_loadu_si512(bytes), _mm512_set1_epi8((char)low));
    return _mm512_cmple_epu8_mask(x, _mm512_set1_epi8((char)(high - low)));
}

INLINE uint32_t simd_count_from(const uint8_t *bytes, uint8_t bound) {
    const __m512i least = _mm512_set1_epi8((char)bound);
    return (uint32_t)__builtin_popcountll(_mm512_cmpge_epu8_mask(_mm512_loadu_si512(bytes), least));
}
