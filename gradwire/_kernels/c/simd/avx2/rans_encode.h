/* Encodes rANS eight lanes to a vector. */

INLINE void simd_prepare(encoder *e, const uint16_t *freq, int tables, size_t n) {}

INLINE size_t simd_look_up(const encoder *e, const uint8_t *tokens, const uint8_t *tables, size_t n,
                           uint32_t *restrict cells) {
    return 0;
}

INLINE bool simd_rounds(unsigned lanes, encoder *e, const uint32_t *cells, size_t n) {
    const unsigned vectors = lanes / 8;
    __m256i states[MAX_LANES / 8];
    uint16_t *words = e->words;
    const __m256i up = _mm256_set1_epi32((int)e->resolution), low = _mm256_set1_epi32(0xFFFF);
    const __m256i down = _mm256_set1_epi32(32 - (int)e->resolution);
    memcpy(states, e->states, 32 * vectors);
    for (size_t i = n; i; i -= 8 * vectors) {
        for (unsigned v = vectors; v--;) {
            size_t at = i - 8 * (vectors - v);
            __m256i x = states[v];
            __m256i cell = _mm256_loadu_si256((const void *)(cells + at));
            __m256i freq = _mm256_and_si256(cell, low);
            __m256i keep = _mm256_cmpgt_epi32(freq, _mm256_srlv_epi32(x, down));
            unsigned emit = 255 ^ (unsigned)_mm256_movemask_ps(_mm256_castsi256_ps(keep));
            __m256i halves = _mm256_and_si256(x, low);
            __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128(halves),
                                              _mm256_extracti128_si256(halves, 1));
            __m128i order = _mm_loadu_si128((const void *)gw_words_to_top[emit]);
            _mm_storeu_si128((void *)(words - 8), _mm_shuffle_epi8(packed, order));
            words -= __builtin_popcount(emit);
            x = _mm256_blendv_epi8(_mm256_srli_epi32(x, 16), x, keep);
            /* AVX2 converts only signed integers, hence x / 2 times 2 / freq. */
            __m256 inverse = _mm256_div_ps(_mm256_set1_ps(2), _mm256_cvtepi32_ps(freq));
            __m256 half = _mm256_cvtepi32_ps(_mm256_srli_epi32(x, 1));
            __m256i q = _mm256_cvtps_epi32(_mm256_mul_ps(half, inverse));
            __m256i r = _mm256_sub_epi32(x, _mm256_mullo_epi32(q, freq));
            __m256i over = _mm256_srai_epi32(r, 31);
            __m256i fits = _mm256_cmpgt_epi32(freq, r);
            q = _mm256_add_epi32(_mm256_add_epi32(q, over),
                                 _mm256_andnot_si256(fits, _mm256_set1_epi32(1)));
            r = _mm256_add_epi32(r, _mm256_and_si256(over, freq));
            r = _mm256_sub_epi32(r, _mm256_andnot_si256(fits, freq));
            r = _mm256_add_epi32(r, _mm256_srli_epi32(cell, 16));
            states[v] = _mm256_add_epi32(_mm256_sllv_epi32(q, up), r);
        }
    }
    memcpy(e->states, states, 32 * vectors);
    e->words = words;
    return true;
}
