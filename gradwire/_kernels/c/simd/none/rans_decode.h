/* Hooks of rans_decode.c. */

/* Fills d->simd from the stream's tables, once its lanes, resolution and cells are set. */
INLINE void simd_prepare(decoder *d, const table *tables, int count) {}

/* Does what rounds_scalar does, for the numbers of lanes that suit it. It may read LOOKAHEAD words
 * past those that it uses. Gives whether it did. */
INLINE bool simd_rounds(unsigned lanes, decoder *d, const uint8_t *tables, size_t n,
                        uint8_t *tokens) {
    return false;
}
