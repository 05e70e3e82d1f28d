/* Hooks of rans.h. */

/* What a level's hooks keep in the encoder and the decoder, for their own use. */
typedef struct {
} simd_encoder_tables, simd_decoder_tables;

/* Sets the bit in `mask` of each leading token that is at least `least`. Gives how many of the
 * n <= 64 tokens it looked at. */
INLINE size_t simd_tokens_at_least(const uint8_t *tokens, size_t n, unsigned least,
                                   uint64_t *mask) {
    return 0;
}
