/* Hooks of dct.c. */

/* Transposes a square one vector wide, into rows that are `stride` apart. Gives whether it did. */
INLINE bool simd_transpose(const float *square, float *restrict out, size_t stride) {
    return false;
}
