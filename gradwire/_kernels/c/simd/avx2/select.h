/* Filters eight values at a time, with a table of each mask's set bits. */

INLINE size_t simd_filter(const float *x, size_t n, int32_t least, uintptr_t next, uint32_t first,
                          uint32_t *offsets, float *restrict kept, size_t *count, size_t *copied) {
    size_t i = 0;
    for (; i + 8 <= n; i += 8) {
        prefetch((const void *)next, i * sizeof *x, 1);
        __m256i keys = _mm256_and_si256(_mm256_loadu_si256((const void *)(x + i)),
                                        _mm256_set1_epi32(0x7FFFFFFF));
        __m256i passed = _mm256_cmpgt_epi32(keys, _mm256_set1_epi32(least - 1));
        unsigned mask = (unsigned)_mm256_movemask_ps(_mm256_castsi256_ps(passed));
        __m256i places = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)gw_set_bits[mask]));
        _mm256_storeu_si256((void *)(offsets + *count),
                            _mm256_add_epi32(places, _mm256_set1_epi32((int)(first + i))));
        *count += (size_t)__builtin_popcount(mask);
    }
    return i;
}

INLINE void simd_compact(uint64_t *positions, float *x, size_t n, int32_t cut, size_t *at,
                         size_t *filled) {}
