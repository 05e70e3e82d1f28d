/* Encodes rANS eight lanes to a vector, and looks the cells of low tokens up by shuffling. */

/* The tokens that are sampled, and what it costs to look 32 up: for each group of cells, for each
 * token that no group holds, and for all of them without shuffles. */
enum { SAMPLE = 512, GROUP_COST = 3, MISS_COST = 16, PLAIN_COST = 36 };

/* Gives the number of groups that serves a sample of the tokens best, or 0. */
INLINE unsigned choose_groups(const uint8_t *tokens, size_t n, unsigned tables) {
    if (n < 8 * SAMPLE) return 0;
    uint16_t counts[TOKENS] = {0};
    /* An odd step, so as not to stay in a few columns. */
    for (size_t i = 0, step = (n / SAMPLE - 1) | 1; i < SAMPLE; i++) counts[tokens[i * step]]++;
    unsigned best = 0, least = PLAIN_COST * SAMPLE, misses = SAMPLE, held = 0;
    for (unsigned groups = 1; groups <= MOST_GROUPS; groups++) {
        for (; held < 16 * groups / tables; held++) misses -= counts[held];
        const unsigned cost = groups * GROUP_COST * SAMPLE + 32 * misses * MISS_COST;
        if (cost < least) best = groups, least = cost;
    }
    return best;
}

INLINE void simd_prepare(encoder *e, const uint16_t *freq, int tables, const uint8_t *tokens,
                         size_t n) {
    e->simd.tables = (unsigned)tables;
    e->simd.groups = choose_groups(tokens, n, e->simd.tables);
    uint32_t before[16] = {0};
    for (unsigned i = 0; i < 16 * e->simd.groups; i++) {
        const uint32_t cell = e->cells[i % e->simd.tables * TOKENS + i / e->simd.tables];
        for (int k = 0; k < 4; k++)
            e->simd.planes[i / 16][k][i % 16] = (uint8_t)((cell ^ before[i % 16]) >> 8 * k);
        before[i % 16] = cell;
    }
}

INLINE size_t shuffle_cells(const unsigned groups, const encoder *e, const uint8_t *tokens,
                            const uint8_t *tables, size_t n, uint32_t *restrict cells) {
    const __m256i last = _mm256_set1_epi8((char)(16 * groups / e->simd.tables - 1));
    const __m256i count = _mm256_set1_epi16((short)e->simd.tables);
    /* Unpacking works within halves of a vector, so the tokens are first reordered to match. */
    const __m256i order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
    size_t i = 0;
    for (; i + 32 <= n; i += 32) {
        const __m256i token = _mm256_loadu_si256((const void *)(tokens + i));
        __m256i index = _mm256_min_epu8(token, last), bytes[4] = {{0}};
        uint32_t missed = ~(uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(index, token));
        if (tables)
            index = _mm256_add_epi8(_mm256_mullo_epi16(index, count),
                                    _mm256_loadu_si256((const void *)(tables + i)));
        index = _mm256_permutevar8x32_epi32(index, order);
        /* A negative index gives zero, so the groups up to the cell's own add up to it. */
        for (unsigned group = 0; group < groups; group++) {
            UNROLL for (int k = 0; k < 4; k++) {
                const __m128i plane = _mm_load_si128((const void *)e->simd.planes[group][k]);
                bytes[k] ^= _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(plane), index);
            }
            index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
        }
        UNROLL for (int half = 0; half < 2; half++) {
            const __m256i freq = half ? _mm256_unpackhi_epi8(bytes[0], bytes[1])
                                      : _mm256_unpacklo_epi8(bytes[0], bytes[1]);
            const __m256i sum = half ? _mm256_unpackhi_epi8(bytes[2], bytes[3])
                                     : _mm256_unpacklo_epi8(bytes[2], bytes[3]);
            _mm256_storeu_si256((void *)(cells + i + 16 * half), _mm256_unpacklo_epi16(freq, sum));
            _mm256_storeu_si256((void *)(cells + i + 16 * half + 8),
                                _mm256_unpackhi_epi16(freq, sum));
        }
        for (; missed; missed &= missed - 1) {
            const size_t at = i + (size_t)__builtin_ctz(missed);
            cells[at] = e->cells[(tables ? tables[at] * TOKENS : 0) + tokens[at]];
        }
    }
    return i;
}

INLINE size_t simd_look_up(const encoder *e, const uint8_t *tokens, const uint8_t *tables, size_t n,
                           uint32_t *restrict cells) {
    if (e->simd.groups == 1) return shuffle_cells(1, e, tokens, tables, n, cells);
    if (e->simd.groups == 2) return shuffle_cells(2, e, tokens, tables, n, cells);
    return e->simd.groups ? shuffle_cells(e->simd.groups, e, tokens, tables, n, cells) : 0;
}

INLINE void vector_rounds(const unsigned vectors, encoder *e, const uint32_t *cells, size_t n) {
    __m256i states[MAX_LANES / 8];
    uint16_t *words = e->words;
    const __m256i up = _mm256_set1_epi32((int)e->resolution), low = _mm256_set1_epi32(0xFFFF);
    const __m256i down = _mm256_set1_epi32(32 - (int)e->resolution);
    const __m256i slots = _mm256_set1_epi32(1 << e->resolution);
    const __m256i low_halves = _mm256_set1_epi64x(0x0D0C090805040100);
    for (unsigned v = 0; v < vectors; v++)
        states[v] = _mm256_loadu_si256((const void *)(e->states + 8 * v));
    for (size_t i = n; i; i -= 8 * vectors) {
        UNROLL for (unsigned v = vectors; v--;) {
            __m256i x = states[v];
            const __m256i cell = _mm256_loadu_si256((const void *)(cells + i - 8 * (vectors - v)));
            const __m256i freq = _mm256_and_si256(cell, low);
            const __m256i keep = _mm256_cmpgt_epi32(freq, _mm256_srlv_epi32(x, down));
            const unsigned emit = 255 ^ (unsigned)_mm256_movemask_ps(_mm256_castsi256_ps(keep));
            const __m128i packed = _mm256_castsi256_si128(
                _mm256_permute4x64_epi64(_mm256_shuffle_epi8(x, low_halves), 8));
            const __m128i order = _mm_loadu_si128((const void *)gw_words_to_top[emit]);
            _mm_storeu_si128((void *)(words - 8), _mm_shuffle_epi8(packed, order));
            words -= __builtin_popcount(emit);
            x = _mm256_srlv_epi32(x, _mm256_andnot_si256(keep, _mm256_set1_epi32(16)));
            /* AVX2 converts only signed integers, hence x / 2 times 2 / freq. */
            const __m256 inverse = _mm256_div_ps(_mm256_set1_ps(2), _mm256_cvtepi32_ps(freq));
            const __m256 half = _mm256_cvtepi32_ps(_mm256_srli_epi32(x, 1));
            const __m256i q = _mm256_cvtps_epi32(_mm256_mul_ps(half, inverse));
            const __m256i r = _mm256_sub_epi32(x, _mm256_mullo_epi32(q, freq));
            /* The quotient may be one off either way, and each unit of it is worth `gap`. */
            const __m256i gap = _mm256_sub_epi32(slots, freq);
            const __m256i over = _mm256_and_si256(_mm256_srai_epi32(r, 31), gap);
            const __m256i under = _mm256_andnot_si256(_mm256_cmpgt_epi32(freq, r), gap);
            x = _mm256_add_epi32(_mm256_sllv_epi32(q, up), _mm256_srli_epi32(cell, 16));
            states[v] = _mm256_add_epi32(_mm256_add_epi32(x, r), _mm256_sub_epi32(under, over));
        }
    }
    for (unsigned v = 0; v < vectors; v++)
        _mm256_storeu_si256((void *)(e->states + 8 * v), states[v]);
    e->words = words;
}

INLINE bool simd_rounds(unsigned lanes, encoder *e, const uint32_t *cells, size_t n) {
    if (lanes == 8) vector_rounds(1, e, cells, n);
    if (lanes == 16) vector_rounds(2, e, cells, n);
    if (lanes == 32) vector_rounds(4, e, cells, n);
    if (lanes == 64) vector_rounds(8, e, cells, n);
    if (lanes == 128) vector_rounds(16, e, cells, n);
    return lanes >= 8;
}
