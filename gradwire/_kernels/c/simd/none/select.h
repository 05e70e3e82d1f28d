/* Hooks of select.c, for float32. */

/* Does what `filter` does for leading values, and gives how many it looked at. `count` starts at 0
 * and becomes how many offsets it wrote, and `copied` how many of their values it put in `kept`.
 * It may write over any of the first n entries of either. */
INLINE size_t simd_filter(const float *x, size_t n, int32_t least, uintptr_t next, uint32_t first,
                          uint32_t *offsets, float *restrict kept, size_t *count, size_t *copied) {
    return 0;
}

/* Moves entries whose key is above `cut` from place `at` down to place `filled`, and advances both.
 * It may stop anywhere, and must stop before a key that equals `cut`. */
INLINE void simd_compact(uint64_t *positions, float *x, size_t n, int32_t cut, size_t *at,
                         size_t *filled) {}
