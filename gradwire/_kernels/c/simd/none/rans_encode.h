/* Hooks of rans_encode.c. */

/* Fills e->simd for a stream of `n` tokens, once its cells are set. */
INLINE void simd_prepare(encoder *e, const uint16_t *freq, int tables, const uint8_t *tokens,
                         size_t n) {}

/* Does what look_up does, for leading tokens. Gives how many. */
INLINE size_t simd_look_up(const encoder *e, const uint8_t *tokens, const uint8_t *tables, size_t n,
                           uint32_t *restrict cells) {
    return 0;
}

/* Does what rounds_scalar does, at VECTOR_RESOLUTION or more, if the lanes suit it. It may write
 * over the SPARE_WORDS below those that it keeps. Gives whether it did. */
INLINE bool simd_rounds(unsigned lanes, encoder *e, const uint32_t *cells, size_t n) {
    return false;
}
