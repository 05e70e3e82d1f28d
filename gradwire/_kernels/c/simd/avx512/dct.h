/* A 16 by 16 transpose in registers, by four rounds of interleaving. */

INLINE bool simd_transpose(const float *square, float *restrict out, size_t stride) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    __m512i rows[16], mixed[16];
    EACH(i, 0, 16) rows[i] = _mm512_loadu_si512(square + 16 * i);
    EACH(round, 0, 4) {
        EACH(i, 0, 16)
        mixed[i] = _mm512_permutex2var_epi32(rows[i / 2], i % 2 ? high : low, rows[i / 2 + 8]);
        EACH(i, 0, 16) rows[i] = mixed[i];
    }
    EACH(i, 0, 16) _mm512_storeu_si512(out + (size_t)i * stride, rows[i]);
    return true;
}
