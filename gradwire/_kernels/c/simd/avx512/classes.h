/* One comparison gives the whole mask. */

INLINE uint64_t simd_at_least(const uint8_t *bytes, uint8_t bound) {
    return _mm512_cmpge_epu8_mask(_mm512_loadu_si512(bytes), _mm512_set1_epi8((char)bound));
}
