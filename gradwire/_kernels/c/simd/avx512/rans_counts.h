/* Counts rANS tokens. */

/* Where a few tokens are nearly all there is, as with exponents, comparing a vector with each of
 * them beats counting one at a time. Gives how many of the tokens it counted. */
INLINE size_t count_common(const int wanted, const uint8_t *tokens, size_t n, uint32_t *counts) {
    enum { COMMON = 16, SAMPLE = 512, RUN = 64 * 255 };
    uint16_t seen[TOKENS] = {0};
    uint8_t listed[TOKENS] = {0};
    __m512i common[COMMON], sums[COMMON];
    unsigned covered = 0, best[COMMON];
    if (n < RUN) return 0;
    for (size_t k = 0; k < SAMPLE; k++) seen[tokens[k / 16 * (n / (SAMPLE / 16)) + k % 16]]++;
    for (int k = 0; k < wanted; k++) {
        uint32_t most = 0;
        for (uint32_t t = 0; t < TOKENS; t++)
            most = MAX(most, listed[t] ? 0 : (seen[t] + 1u) << 8 | t);
        best[k] = most & 255;
        covered += seen[best[k]];
        listed[best[k]] = 0xFF;
        common[k] = _mm512_set1_epi8((char)best[k]);
    }
    if (covered < SAMPLE - SAMPLE / 16) return 0;
    __m512i lookup[4];
    memcpy(lookup, listed, sizeof lookup);
    n -= n % 64;
    for (size_t from = 0; from < n; from += RUN) {
        UNROLL for (int k = 0; k < wanted; k++) sums[k] = _mm512_setzero_si512();
        uint64_t rare[RUN / 64 + 1];
        uint16_t starts[RUN / 64 + 1];
        size_t pending = 0;
        for (size_t i = from; i < MIN(from + RUN, n); i += 64) {
            const __m512i x = _mm512_loadu_si512(tokens + i);
            UNROLL for (int k = 0; k < wanted; k++) sums[k] = _mm512_mask_sub_epi8(
                sums[k], _mm512_cmpeq_epi8_mask(x, common[k]), sums[k], _mm512_set1_epi8(-1));
            const uint64_t others = ~_mm512_movepi8_mask(look_up_bytes(lookup, x));
            rare[pending] = others, starts[pending] = (uint16_t)(i - from);
            pending += others != 0;
        }
        /* A round takes one rare token from each vector that has any left, with no branch to miss.
         */
        for (size_t left; pending; pending = left) {
            left = 0;
            for (size_t k = 0; k < pending; k++) {
                const uint64_t others = rare[k] & (rare[k] - 1);
                counts[tokens[from + starts[k] + (size_t)__builtin_ctzll(rare[k])]]++;
                rare[left] = others, starts[left] = starts[k];
                left += others != 0;
            }
        }
        UNROLL for (int k = 0; k < wanted; k++) counts[best[k]] +=
            (uint32_t)_mm512_reduce_add_epi64(_mm512_sad_epu8(sums[k], _mm512_setzero_si512()));
    }
    return n;
}

INLINE size_t simd_count(const uint8_t *tokens, size_t n, unsigned width, uint32_t *counts) {
    return width <= 2 ? count_common(4, tokens, n, counts) : count_common(16, tokens, n, counts);
}

INLINE size_t simd_list_cells(const uint8_t *tables, const uint8_t *tokens, size_t n,
                              uint32_t *cells, size_t *listed) {
    size_t i = 0;
    for (; i + 16 <= n; i += 16) {
        __m512i token = _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(tokens + i)));
        __m512i table = _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(tables + i)));
        __m512i cell = _mm512_or_si512(_mm512_slli_epi32(table, 8), token);
        const __mmask16 nonzero = _mm512_test_epi32_mask(token, token);
        _mm512_storeu_si512(cells + *listed, _mm512_mask_compress_epi32(cell, nonzero, cell));
        *listed += (size_t)__builtin_popcount(nonzero);
    }
    return i;
}
