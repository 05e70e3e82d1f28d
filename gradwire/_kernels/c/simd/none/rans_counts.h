/* Hooks of rans_counts.h. */

/* Adds leading tokens, of symbols that are `width` bits wide, to `counts`. Gives how many. */
INLINE size_t simd_count(const uint8_t *tokens, size_t n, unsigned width, uint32_t *counts) {
    return 0;
}

/* Does what list_cells does for leading tokens, adding to `listed`. Gives how many it looked at. */
INLINE size_t simd_list_cells(const uint8_t *tables, const uint8_t *tokens, size_t n,
                              uint32_t *cells, size_t *listed) {
    return 0;
}
