/* What the rANS encoder and decoder share. */

enum { MOST_GROUPS = 8 };

typedef struct {
    /* The four bytes of the cells of the first tokens, in groups of 16 and each XORed with the
     * group before. A cell's place is token * tables + table. */
    _Alignas(16) uint8_t planes[MOST_GROUPS][4][16];
    unsigned groups, tables;
} simd_encoder_tables;

typedef struct {
} simd_decoder_tables;

INLINE size_t simd_tokens_at_least(const uint8_t *tokens, size_t n, unsigned least,
                                   uint64_t *mask) {
    size_t i = 0;
    for (; i + 32 <= n; i += 32) {
        __m256i t = _mm256_loadu_si256((const void *)(tokens + i));
        __m256i same = _mm256_cmpeq_epi8(t, _mm256_max_epu8(t, _mm256_set1_epi8((char)least)));
        *mask |= (uint64_t)(uint32_t)_mm256_movemask_epi8(same) << i;
    }
    return i;
}
