/* The mean of a byte and 255 - bound, rounded up, has its top bit set from the bound on. */

INLINE uint64_t simd_at_least(const uint8_t *bytes, uint8_t bound) {
    const __m128i rest = _mm_set1_epi8((char)~bound);
    uint64_t mask = 0;
    UNROLL for (int at = 0; at < 64; at += 16) {
        const __m128i x = _mm_loadu_si128((const void *)(bytes + at));
        mask |= (uint64_t)_mm_movemask_epi8(_mm_avg_epu8(x, rest)) << at;
    }
    return mask;
}
