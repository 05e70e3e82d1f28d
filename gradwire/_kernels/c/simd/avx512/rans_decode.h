/* Decodes rANS 16 lanes to a vector, finding tokens either by a search or by gathering cells. */

INLINE __m512i refill(__m512i x, const uint8_t **words) {
    __mmask16 need = _mm512_cmplt_epu32_mask(x, _mm512_set1_epi32(STATE_FLOOR));
    __m512i next = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)*words));
    *words += 2 * __builtin_popcount(need);
    return _mm512_mask_or_epi32(x, need, _mm512_slli_epi32(x, 16),
                                _mm512_maskz_expand_epi32(need, next));
}

/* With one table, row k holds step k of a binary search among the tokens that occur; the last two
 * steps need 2 and 4 rows. With contexts, row k holds where token k + 1 begins in each table. */
static void fill_edges(decoder *d, const table *tables, int count) {
    memset(d->simd.edges, 0, sizeof d->simd.edges);
    memset(d->simd.leaves, 0, sizeof d->simd.leaves);
    d->simd.depth = 0;
    d->simd.misses = 0;
    if (count > 1) {
        for (const table *t = tables; t < tables + count; t++) {
            for (unsigned k = 0, sum = 0; k < SEARCHED_TOKENS; k++) {
                sum += k >= t->first && k <= t->last ? t->freq[k] : 0;
                d->simd.edges[k][t - tables] = (uint16_t)(sum << (d->resolution - t->resolution));
            }
        }
        return;
    }
    unsigned present = 0;
    for (unsigned token = tables->first; token <= tables->last; token++)
        if (tables->freq[token]) d->simd.leaves[present++] = (uint8_t)token;
    d->simd.depth = bitlen(present - 1);
    for (unsigned k = 1, sum = 0; k < 1u << d->simd.depth; k++) {
        const unsigned low = (unsigned)__builtin_ctz(k), step = d->simd.depth - 1 - low,
                       node = k >> (low + 1);
        sum += k <= present ? tables->freq[d->simd.leaves[k - 1]] : 0;
        d->simd.edges[step + (step == 7) + node / 32][node % 32] = (uint16_t)sum;
    }
}

/* Finds tokens by searching in registers, 32 lanes at a time, which is several times faster than
 * gathering on CPUs whose microcode guards gathers. Two vectors of states share one of 16-bit
 * slots: the first has its even places and the second its odd ones. */
INLINE void search_rounds(const unsigned pairs, decoder *d, const uint8_t *tables, size_t n,
                          uint8_t *tokens) {
    __m512i states[MAX_LANES / 16];
    const uint8_t *words = d->words;
    const unsigned depth = d->simd.depth;
    const __m512i *edges = (const __m512i *)d->simd.edges, one = _mm512_set1_epi16(1);
    const __m512i shift = _mm512_set1_epi32((int)d->resolution), half = _mm512_set1_epi32(0xFFFF);
    const __m512i total = _mm512_set1_epi16((short)(1 << d->resolution));
    _Alignas(64) uint8_t to_lanes[64] = {0}, to_places[64] = {0};
    for (int i = 0; i < 32; i++) {
        to_lanes[i] = (uint8_t)(i % 16 * 4 + i / 16 * 2);
        to_places[to_lanes[i]] = (uint8_t)i;
    }
    const __m512i lane_order = _mm512_load_si512(to_lanes),
                  place_order = _mm512_load_si512(to_places);
    for (unsigned v = 0; v < 2 * pairs; v++) states[v] = _mm512_loadu_si512(d->states + 16 * v);
    for (size_t i = 0; i < n; i += 32 * pairs) {
        __m512i slot[MAX_LANES / 32], token[MAX_LANES / 32], low[MAX_LANES / 32],
            high[MAX_LANES / 32];
        UNROLL for (unsigned p = 0; p < pairs; p++) {
            slot[p] = _mm512_mask_blend_epi16(0xAAAAAAAA, states[2 * p],
                                              _mm512_slli_epi32(states[2 * p + 1], 16));
            slot[p] = _mm512_and_si512(slot[p], _mm512_sub_epi16(total, one));
            token[p] = low[p] = _mm512_setzero_si512();
            high[p] = total;
        }
        UNROLL for (unsigned step = 0; step < 8; step++) {
            if (tables || step >= depth) break;
            UNROLL for (unsigned p = 0; p < pairs; p++) {
                __m512i edge = step < 6 ? _mm512_permutexvar_epi16(token[p], edges[step])
                               : step == 6
                                   ? _mm512_permutex2var_epi16(edges[6], token[p], edges[7])
                                   : _mm512_mask_blend_epi16(
                                         _mm512_test_epi16_mask(token[p], _mm512_set1_epi16(64)),
                                         _mm512_permutex2var_epi16(edges[8], token[p], edges[9]),
                                         _mm512_permutex2var_epi16(edges[10], token[p], edges[11]));
                __mmask32 below = _mm512_cmplt_epu16_mask(slot[p], edge);
                high[p] = _mm512_mask_mov_epi16(high[p], below, edge);
                low[p] = _mm512_mask_mov_epi16(edge, below, low[p]);
                token[p] = _mm512_add_epi16(token[p], token[p]);
                token[p] = _mm512_mask_mov_epi16(_mm512_or_si512(token[p], one), below, token[p]);
            }
        }
        UNROLL for (unsigned p = 0; tables && p < pairs; p++) {
            __m512i which =
                _mm512_castsi256_si512(_mm256_loadu_si256((const void *)(tables + i + 32 * p)));
            which = _mm512_maskz_permutexvar_epi8(0x5555555555555555, place_order, which);
            /* The edges do not depend on the state, so only the choices among them wait for it. */
            __m512i edge[SEARCHED_TOKENS];
            UNROLL for (unsigned k = 0; k < SEARCHED_TOKENS; k++) edge[k] =
                _mm512_permutexvar_epi16(which, edges[k]);
            high[p] = edge[SEARCHED_TOKENS - 1];
            const __mmask32 reached = _mm512_cmpge_epu16_mask(slot[p], high[p]);
            UNROLL for (unsigned span = SEARCHED_TOKENS / 2; span; span /= 2) {
                const __mmask32 above = _mm512_cmpge_epu16_mask(slot[p], edge[span - 1]);
                low[p] = _mm512_mask_mov_epi16(low[p], above, edge[span - 1]);
                high[p] = _mm512_mask_mov_epi16(edge[span - 1], above, high[p]);
                token[p] = _mm512_mask_add_epi16(token[p], above, token[p],
                                                 _mm512_set1_epi16((short)span));
                UNROLL for (unsigned k = 0; k + 1 < span; k++) edge[k] =
                    _mm512_mask_mov_epi16(edge[k], above, edge[span + k]);
            }
            if (LIKELY(!reached)) continue;
            uint16_t slots[32], owners[32];
            _mm512_storeu_si512(slots, slot[p]);
            _mm512_storeu_si512(owners, which);
            for (uint32_t missed = reached; missed; missed &= missed - 1, d->simd.misses++) {
                const unsigned at = (unsigned)__builtin_ctz(missed);
                const uint32_t cell = d->cells[(size_t)owners[at] << d->resolution | slots[at]];
                const uint32_t start = slots[at] - (cell >> 8 & 4095);
                token[p] = _mm512_mask_set1_epi16(token[p], 1u << at, (uint8_t)cell);
                low[p] = _mm512_mask_set1_epi16(low[p], 1u << at, (short)start);
                high[p] =
                    _mm512_mask_set1_epi16(high[p], 1u << at, (short)(start + (cell >> 20) + 1));
            }
        }
        UNROLL for (unsigned p = 0; p < pairs; p++) {
            __m512i freq = _mm512_sub_epi16(high[p], low[p]),
                    rest = _mm512_sub_epi16(slot[p], low[p]);
            UNROLL for (unsigned v = 2 * p; v < 2 * p + 2; v++) {
                __m512i f = v % 2 ? _mm512_srli_epi32(freq, 16) : _mm512_and_si512(freq, half);
                __m512i r = v % 2 ? _mm512_srli_epi32(rest, 16) : _mm512_and_si512(rest, half);
                __m512i x = _mm512_mullo_epi32(_mm512_srlv_epi32(states[v], shift), f);
                states[v] = refill(_mm512_add_epi32(x, r), &words);
            }
            __m256i bytes = _mm512_castsi512_si256(_mm512_permutexvar_epi8(lane_order, token[p]));
            _mm256_storeu_si256((void *)(tokens + i + 32 * p), bytes);
        }
    }
    const __m512i *leaves = (const __m512i *)d->simd.leaves;
    for (size_t i = 0; !tables && i < n; i += 64) {
        const __mmask64 present = low_bits((unsigned)MIN(n - i, 64));
        __m512i leaf = _mm512_maskz_loadu_epi8(present, tokens + i);
        _mm512_mask_storeu_epi8(tokens + i, present, look_up_bytes(leaves, leaf));
    }
    for (unsigned v = 0; v < 2 * pairs; v++) _mm512_storeu_si512(d->states + 16 * v, states[v]);
    d->words = words;
}

INLINE void gather_rounds(const unsigned vectors, decoder *d, const uint8_t *tables, size_t n,
                          uint8_t *tokens) {
    __m512i states[MAX_LANES / 16];
    const uint8_t *words = d->words;
    const uint32_t *cells = d->cells;
    const __m512i shift = _mm512_set1_epi32((int)d->resolution);
    const __m512i slots = _mm512_set1_epi32((1 << d->resolution) - 1);
    for (unsigned v = 0; v < vectors; v++) states[v] = _mm512_loadu_si512(d->states + 16 * v);
    for (size_t i = 0; i < n; i += 16 * vectors) {
        UNROLL for (unsigned v = 0; v < vectors; v++) {
            __m512i x = states[v], index = _mm512_and_si512(x, slots);
            if (tables) {
                __m128i bytes = _mm_loadu_si128((const void *)(tables + i + 16 * v));
                index =
                    _mm512_or_si512(index, _mm512_sllv_epi32(_mm512_cvtepu8_epi32(bytes), shift));
            }
            __m512i cell = _mm512_i32gather_epi32(index, cells, 4);
            __m512i q = _mm512_srlv_epi32(x, shift);
            __m512i r = _mm512_and_si512(_mm512_srli_epi32(cell, 8), _mm512_set1_epi32(4095));
            x = _mm512_add_epi32(_mm512_mullo_epi32(q, _mm512_srli_epi32(cell, 20)),
                                 _mm512_add_epi32(q, r));
            states[v] = refill(x, &words);
            _mm_storeu_si128((void *)(tokens + i + 16 * v), _mm512_cvtepi32_epi8(cell));
        }
    }
    for (unsigned v = 0; v < vectors; v++) _mm512_storeu_si512(d->states + 16 * v, states[v]);
    d->words = words;
}

INLINE void simd_prepare(decoder *d, const table *tables, int count) {
    if (d->lanes >= 32) fill_edges(d, tables, count);
}

INLINE bool simd_rounds(unsigned lanes, decoder *d, const uint8_t *tables, size_t n,
                        uint8_t *tokens) {
    if (lanes == 16) gather_rounds(1, d, tables, n, tokens);
    /* Where misses have been common, gathering wins; the search gets another try in a while. */
    if (lanes == 32 && d->simd.depth > 5) {
        /* So few lanes would wait for each step of the search. */
        gather_rounds(2, d, tables, n, tokens);
    } else if (lanes >= 32 && d->simd.misses > CHUNK / 16) {
        if (lanes == 32) gather_rounds(2, d, tables, n, tokens);
        if (lanes >= 64) gather_rounds(lanes / 16, d, tables, n, tokens);
        d->simd.misses -= CHUNK / 128;
    } else if (lanes >= 32) {
        d->simd.misses = 0;
        if (lanes == 32) search_rounds(1, d, tables, n, tokens);
        if (lanes == 64) search_rounds(2, d, tables, n, tokens);
        if (lanes == 128) search_rounds(4, d, tables, n, tokens);
    }
    return lanes > 8;
}
