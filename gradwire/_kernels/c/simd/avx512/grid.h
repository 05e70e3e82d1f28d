/* Expands trellis codes in one pass, with the states in a register. */

INLINE int64_t simd_expand(int size, const uint8_t *codes, size_t n, const float *table,
                           uint32_t *lane_states, float *sum, bool add) {
    uint32_t next[2 * STATES];
    for (uint32_t k = 0; k < 2 * STATES; k++) next[k] = next_state(k % STATES, k / STATES);
    const __m512i transitions = _mm512_loadu_si512(next), one = _mm512_set1_epi32(1);
    const __m512 step = _mm512_set1_ps(table[0]), largest = _mm512_set1_ps(FLT_MAX);
    const __m512 centroids = _mm512_maskz_loadu_ps(0xE, table);
    __m512i states = _mm512_setzero_si512();
    size_t i = 0;
    for (; i + TRELLISES <= n; i += TRELLISES) {
        const void *at = codes + i * size;
        prefetch(sum + i, 4096, 1);
        __m512i code =
            size == 1   ? _mm512_cvtepu8_epi32(_mm_loadu_si128(at))
            : size == 2 ? _mm512_cvtepu16_epi32(_mm256_loadu_si256(at))
                        : _mm512_and_si512(_mm512_loadu_si512(at), _mm512_set1_epi32(0x3FFFFFFF));
        __m512 value = _mm512_mask_permutexvar_ps(
            _mm512_mul_ps(_mm512_cvtepi32_ps(code), step),
            _mm512_cmplt_epu32_mask(code, _mm512_set1_epi32(4)), code, centroids);
        __m512i sign = _mm512_slli_epi32(_mm512_xor_si512(code, states), 31);
        __m512i parity = _mm512_slli_epi32(_mm512_add_epi32(code, one), 2);
        states = _mm512_permutexvar_epi32(
            _mm512_ternarylogic_epi32(parity, _mm512_set1_epi32(8), states, 0xEA), transitions);
        value = _mm512_xor_ps(value, _mm512_castsi512_ps(sign));
        value = _mm512_add_ps(add ? _mm512_loadu_ps(sum + i) : _mm512_setzero_ps(), value);
        /* The lesser magnitude, with the value's sign. */
        _mm512_storeu_ps(sum + i, _mm512_range_ps(value, largest, 2));
    }
    _mm512_storeu_si512(lane_states, states);
    return (int64_t)i;
}

INLINE bool simd_look_up(const uint8_t *marked, const float *table, float *sum, bool add) {
    return false;
}
