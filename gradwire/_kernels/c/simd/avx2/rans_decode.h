/* Decodes rANS eight lanes to a vector. */

/* Eight plain loads: on most CPUs with AVX2, microcode makes the gather instruction slower. */
INLINE __m256i gather8(const uint32_t *cells, const uint32_t places[8]) {
#define CELL(i) _mm256_set1_epi32((int)cells[places[i]])
#define TWO(i) _mm256_blend_epi32(CELL(i), CELL(i + 1), 0xAA)
    return _mm256_blend_epi32(_mm256_blend_epi32(TWO(0), TWO(2), 0xCC),
                              _mm256_blend_epi32(TWO(4), TWO(6), 0xCC), 0xF0);
#undef TWO
#undef CELL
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
        _Alignas(32) uint32_t places[MAX_LANES];
        for (unsigned v = 0; v < vectors; v++) {
            __m256i index = _mm256_and_si256(states[v], slots);
            if (tables) {
                __m128i bytes = _mm_loadl_epi64((const void *)(tables + i + 8 * v));
                index =
                    _mm256_or_si256(index, _mm256_sllv_epi32(_mm256_cvtepu8_epi32(bytes), shift));
            }
            _mm256_store_si256((void *)(places + 8 * v), index);
        }
        /* Loading the places is quicker than taking them out of vectors. */
        __asm__("" : "+m"(places));
        for (unsigned v = 0; v < vectors; v++) {
            __m256i x = states[v], cell = gather8(cells, places + 8 * v);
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
    if (lanes == 16) gather_rounds(2, d, tables, n, tokens);
    if (lanes > 16) gather_rounds(lanes / 8, d, tables, n, tokens);
    return lanes > 8;
}
