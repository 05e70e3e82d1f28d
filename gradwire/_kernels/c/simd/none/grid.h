/* Hooks of grid.c. */

/* Expands leading trellis codes, of `size` bytes each, into `sum`, and sets the trellis states that
 * follow them. `table` is the step and three centroids. Gives how many codes it did, which is a
 * multiple of TRELLISES. */
INLINE int64_t simd_expand(int size, const uint8_t *codes, size_t n, const float *table,
                           uint32_t *lane_states, float *sum, bool add) {
    return 0;
}

/* Does what look_up does, for trellis codes and from the same `table` as above. Gives whether it
 * did. */
INLINE bool simd_look_up(const uint8_t *marked, const float *table, float *sum, bool add) {
    return false;
}
