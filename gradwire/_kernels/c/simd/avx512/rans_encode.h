/* Encodes rANS 16 lanes to a vector, and looks cells up by permutation. */

INLINE void simd_prepare(encoder *e, const uint16_t *freq, int tables, const uint8_t *tokens,
                         size_t n) {
    e->simd.token_bits = 8 - bitlen((unsigned)tables - 1);
    for (unsigned i = 0; n >= 64 && i < TOKENS; i++) {
        unsigned table = MIN(i >> e->simd.token_bits, (unsigned)tables - 1);
        uint32_t cell = e->cells[table * TOKENS + (i & ((1u << e->simd.token_bits) - 1))];
        for (int k = 0; k < 4; k++) e->simd.planes[k][i] = (uint8_t)(cell >> 8 * k);
    }
    uint64_t taken = 0;
    e->simd.folded = tables == 1 && n >= CHUNK;
    for (unsigned t = 0; e->simd.folded && t < TOKENS; t++) {
        e->simd.folded = !freq[t] || !(taken >> t % 64 & 1);
        taken |= (uint64_t)(freq[t] != 0) << t % 64;
    }
    for (unsigned t = 64; e->simd.folded && t < TOKENS; t++)
        for (int k = 0; freq[t] && k < 4; k++) e->simd.planes[k][t % 64] = e->simd.planes[k][t];
}

INLINE size_t simd_look_up(const encoder *e, const uint8_t *tokens, const uint8_t *tables, size_t n,
                           uint32_t *restrict cells) {
    size_t i = 0;
    /* Unpacking works within quarters of a vector, so the tokens are first reordered to match. */
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    for (; i + 64 <= n; i += 64) {
        __m512i index = _mm512_loadu_si512(tokens + i), bytes[4];
        uint64_t missed = 0;
        if (tables) {
            missed =
                _mm512_cmpge_epu8_mask(index, _mm512_set1_epi8((char)(1 << e->simd.token_bits)));
            index = _mm512_add_epi8(
                index, _mm512_slli_epi16(_mm512_loadu_si512(tables + i), (int)e->simd.token_bits));
        }
        index = _mm512_permutexvar_epi32(order, index);
        UNROLL for (int k = 0; k < 4; k++) bytes[k] =
            e->simd.folded ? _mm512_permutexvar_epi8(index, _mm512_load_si512(e->simd.planes[k]))
                           : look_up_bytes((const __m512i *)e->simd.planes[k], index);
        __m512i freq = _mm512_unpacklo_epi8(bytes[0], bytes[1]),
                sum = _mm512_unpacklo_epi8(bytes[2], bytes[3]);
        _mm512_storeu_si512(cells + i, _mm512_unpacklo_epi16(freq, sum));
        _mm512_storeu_si512(cells + i + 16, _mm512_unpackhi_epi16(freq, sum));
        freq = _mm512_unpackhi_epi8(bytes[0], bytes[1]),
        sum = _mm512_unpackhi_epi8(bytes[2], bytes[3]);
        _mm512_storeu_si512(cells + i + 32, _mm512_unpacklo_epi16(freq, sum));
        _mm512_storeu_si512(cells + i + 48, _mm512_unpackhi_epi16(freq, sum));
        for (; missed; missed &= missed - 1) {
            size_t at = i + (size_t)__builtin_ctzll(missed);
            cells[at] = e->cells[tables[at] * TOKENS + tokens[at]];
        }
    }
    return i;
}

INLINE void vector_rounds(const unsigned vectors, encoder *e, const uint32_t *cells, size_t n) {
    static const uint16_t low_halves[48] = {[17] = 2, 4,  6,  8,  10, 12, 14, 16,
                                            18,       20, 22, 24, 26, 28, 30};
    __m512i states[MAX_LANES / 16];
    uint16_t *words = e->words;
    const __m512i down = _mm512_set1_epi32(32 - (int)e->resolution);
    const __m512i up = _mm512_set1_epi32((int)e->resolution);
    const __m512i slots = _mm512_set1_epi32(1 << e->resolution);
    /* Few lanes wait on their states, which an inverse need not. Its extra rounding is harmless
     * once quotients are below 2^21. */
    const bool by_inverse = vectors <= 4 && e->resolution > VECTOR_RESOLUTION;
    for (unsigned v = 0; v < vectors; v++) states[v] = _mm512_loadu_si512(e->states + 16 * v);
    for (size_t i = n; i; i -= 16 * vectors) {
        UNROLL for (unsigned v = vectors; v--;) {
            size_t at = i - 16 * (vectors - v);
            __m512i x = states[v];
            __m512i cell = _mm512_loadu_si512(cells + at);
            __m512i freq = _mm512_and_si512(cell, _mm512_set1_epi32(0xFFFF));
            __mmask16 emit = _mm512_cmpge_epu32_mask(_mm512_srlv_epi32(x, down), freq);
            unsigned count = (unsigned)__builtin_popcount(emit);
            words -= count;
            /* One permutation narrows the words and moves them to the top of the store. */
            __m512i order = _mm512_loadu_si512(low_halves + count);
            __m512i top = _mm512_permutexvar_epi16(order, _mm512_maskz_compress_epi32(emit, x));
            _mm256_storeu_si256((void *)(words + count - 16), _mm512_castsi512_si256(top));
            x = _mm512_mask_srli_epi32(x, emit, x, 16);
            /* Every rounding is down, so the quotient is right or one short. */
            enum { TOWARD_ZERO = _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC };
            const __m512 state = _mm512_cvt_roundepu32_ps(x, TOWARD_ZERO);
            const __m512 divisor = _mm512_cvtepi32_ps(freq);
            __m512 ratio;
            if (by_inverse) {
                ratio = _mm512_div_round_ps(_mm512_set1_ps(1), divisor, TOWARD_ZERO);
                ratio = _mm512_mul_round_ps(state, ratio, TOWARD_ZERO);
            } else {
                ratio = _mm512_div_round_ps(state, divisor, TOWARD_ZERO);
            }
            __m512i q = _mm512_cvttps_epi32(ratio), gap = _mm512_sub_epi32(slots, freq);
            /* The remainder is below twice the frequency, so the quicker 16-bit product serves. */
            __m512i r = _mm512_maskz_sub_epi16(0x55555555, x, _mm512_mullo_epi16(q, freq));
            x = _mm512_add_epi32(_mm512_sllv_epi32(q, up), _mm512_srli_epi32(cell, 16));
            x = _mm512_add_epi32(x, r);
            states[v] = _mm512_mask_add_epi32(x, _mm512_cmpge_epu32_mask(r, freq), x, gap);
        }
    }
    for (unsigned v = 0; v < vectors; v++) _mm512_storeu_si512(e->states + 16 * v, states[v]);
    e->words = words;
}

INLINE bool simd_rounds(unsigned lanes, encoder *e, const uint32_t *cells, size_t n) {
    if (lanes == 16) vector_rounds(1, e, cells, n);
    if (lanes == 32) vector_rounds(2, e, cells, n);
    if (lanes == 64) vector_rounds(4, e, cells, n);
    if (lanes == 128) vector_rounds(8, e, cells, n);
    return lanes >= 16;
}
