/* Finds the values of trellis codes eight at a time, with the centroids in a register. */

INLINE int64_t simd_expand(int size, const uint8_t *codes, size_t n, const float *table,
                           uint32_t *lane_states, float *sum, bool add) {
    return 0;
}

INLINE bool simd_look_up(const uint8_t *marked, const float *table, float *sum, bool add) {
    const __m256 step = _mm256_set1_ps(table[0]);
    /* What turns the bits of level * step into those of the magnitude, by level modulo 4. */
    const __m128 four = _mm_xor_ps(_mm_setr_ps(0, table[1], table[2], table[3]),
                                   _mm_setr_ps(0, table[0], 2 * table[0], 3 * table[0]));
    const __m256 corrections = _mm256_setr_m128(four, four);
    for (size_t line = 0; line < RUN; line += 16) {
        prefetch(sum + line, 4096, 1);
        UNROLL for (size_t i = line; i < line + 16; i += 8) {
            const __m256i byte = _mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)(marked + i)));
            const __m256i level = _mm256_and_si256(byte, _mm256_set1_epi32(SIGN - 1));
            const __m256i sign = _mm256_and_si256(byte, _mm256_set1_epi32(INT32_MIN));
            const __m256 correction =
                _mm256_permutevar_ps(corrections, _mm256_min_epi32(level, _mm256_set1_epi32(4)));
            __m256 value = _mm256_mul_ps(_mm256_cvtepi32_ps(level), step);
            value = _mm256_xor_ps(value, _mm256_xor_ps(correction, _mm256_castsi256_ps(sign)));
            const __m256 before = add ? _mm256_loadu_ps(sum + i) : _mm256_setzero_ps();
            _mm256_storeu_ps(sum + i, _mm256_add_ps(before, value));
        }
    }
    return true;
}
