/* Filters 16 values at a time, with the compress instructions. */

INLINE size_t simd_filter(const float *x, size_t n, int32_t least, uintptr_t next, uint32_t first,
                          uint32_t *offsets, float *restrict kept, size_t *count, size_t *copied) {
    size_t i = 0;
    __m512i places = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    places = _mm512_add_epi32(places, _mm512_set1_epi32((int)first));
    for (; i + 16 <= n; i += 16) {
        prefetch((const void *)next, i * sizeof *x, 1);
        __m512i values = _mm512_loadu_si512(x + i);
        __m512i keys = _mm512_and_si512(values, _mm512_set1_epi32(0x7FFFFFFF));
        __mmask16 mask = _mm512_cmpge_epi32_mask(keys, _mm512_set1_epi32(least));
        _mm512_storeu_si512(offsets + *count, _mm512_maskz_compress_epi32(mask, places));
        _mm512_storeu_si512(kept + *count, _mm512_maskz_compress_epi32(mask, values));
        places = _mm512_add_epi32(places, _mm512_set1_epi32(16));
        *count += (size_t)__builtin_popcount(mask);
    }
    *copied = *count;
    return i;
}

INLINE void simd_compact(uint64_t *positions, float *x, size_t n, int32_t cut, size_t *at,
                         size_t *filled) {
    size_t i = *at;
    for (; i + 16 <= n; i += 16) {
        const __m512i values = _mm512_loadu_si512(x + i), key = _mm512_set1_epi32(cut);
        const __m512i keys = _mm512_and_si512(values, _mm512_set1_epi32(0x7FFFFFFF));
        if (_mm512_cmpeq_epi32_mask(keys, key)) break;
        const __mmask16 mask = _mm512_cmpgt_epi32_mask(keys, key);
        _mm512_storeu_si512(x + *filled, _mm512_maskz_compress_epi32(mask, values));
        UNROLL for (size_t half = 0; half < 16; half += 8) {
            const __mmask8 part = (__mmask8)(mask >> half);
            const __m512i places = _mm512_loadu_si512(positions + i + half);
            _mm512_storeu_si512(positions + *filled, _mm512_maskz_compress_epi64(part, places));
            *filled += (size_t)__builtin_popcount(part);
        }
    }
    *at = i;
}
