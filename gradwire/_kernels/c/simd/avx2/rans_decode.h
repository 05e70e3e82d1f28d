/* Decodes rANS eight lanes to a vector. */

/* Eight plain loads: on most CPUs with AVX2, microcode makes the gather instruction slower. */
INLINE __m256i gather8(const uint32_t *cells, __m256i index) {
    __m128i halves[2] = {_mm256_castsi256_si128(index), _mm256_extracti128_si256(index, 1)};
    UNROLL for (int h = 0; h < 2; h++) {
        uint64_t low = (uint64_t)_mm_cvtsi128_si64(halves[h]),
                 high = (uint64_t)_mm_extract_epi64(halves[h], 1);
        halves[h] = _mm_setr_epi32((int)cells[(uint32_t)low], (int)cells[low >> 32],
                                   (int)cells[(uint32_t)high], (int)cells[high >> 32]);
    }
    return _mm256_setr_m128i(halves[0], halves[1]);
}

INLINE void simd_prepare(decoder *d, const table *tables, int count) {}

INLINE void gather_rounds(const unsigned vectors, decoder *d, const uint8_t *tables, size_t n,
                          uint8_t *tokens) {
    __m256i states[MAX_LANES / 8];
    const uint8_t *words = d->words;
    const uint32_t *cells = d->cells;
    const __m256i shift = _mm256_set1_epi32((int)d->resolution);
    const __m256i slots = _mm256_set1_epi32((1 << d->resolution) - 1);
    memcpy(states, d->states, 32 * vectors);
    for (size_t i = 0; i < n; i += 8 * vectors) {
        for (unsigned v = 0; v < vectors; v++) {
            __m256i x = states[v], index = _mm256_and_si256(x, slots);
            if (tables) {
                __m128i bytes = _mm_loadl_epi64((const void *)(tables + i + 8 * v));
                index =
                    _mm256_or_si256(index, _mm256_sllv_epi32(_mm256_cvtepu8_epi32(bytes), shift));
            }
            __m256i cell = gather8(cells, index);
            __m256i q = _mm256_srlv_epi32(x, shift);
            __m256i r = _mm256_and_si256(_mm256_srli_epi32(cell, 8), _mm256_set1_epi32(4095));
            x = _mm256_add_epi32(_mm256_mullo_epi32(q, _mm256_srli_epi32(cell, 20)),
                                 _mm256_add_epi32(q, r));
            __m256i need = _mm256_cmpeq_epi32(_mm256_srli_epi32(x, 16), _mm256_setzero_si256());
            unsigned mask = (unsigned)_mm256_movemask_ps(_mm256_castsi256_ps(need));
            __m256i next = _mm256_permutevar8x32_epi32(
                _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)words)),
                _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)gw_bit_ranks[mask])));
            states[v] =
                _mm256_blendv_epi8(x, _mm256_or_si256(_mm256_slli_epi32(x, 16), next), need);
            words += 2 * __builtin_popcount(mask);
            __m256i low = _mm256_shuffle_epi8(cell, _mm256_set1_epi32(0x0C080400));
            _mm_storel_epi64(
                (void *)(tokens + i + 8 * v),
                _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
        }
    }
    memcpy(d->states, states, 32 * vectors);
    d->words = words;
}

INLINE bool simd_rounds(unsigned lanes, decoder *d, const uint8_t *tables, size_t n,
                        uint8_t *tokens) {
    if (lanes > 8) gather_rounds(lanes / 8, d, tables, n, tokens);
    return lanes > 8;
}
