/* What the rANS encoder and decoder share. */

typedef struct {
} simd_encoder_tables, simd_decoder_tables;

INLINE size_t simd_tokens_at_least(const uint8_t *tokens, size_t n, unsigned least,
                                   uint64_t *mask) {
    size_t i = 0;
    for (; i + 16 <= n; i += 16) {
        __m128i t = _mm_loadu_si128((const void *)(tokens + i));
        __m128i same = _mm_cmpeq_epi8(t, _mm_max_epu8(t, _mm_set1_epi8((char)least)));
        *mask |= (uint64_t)_mm_movemask_epi8(same) << i;
    }
    return i;
}
