/* Hooks of classes.h. Each looks at 64 bytes. */

/* Bit i says whether byte i is from `low` to `high`. */
INLINE uint64_t simd_between(const uint8_t *bytes, uint8_t low, uint8_t high) {
    uint64_t mask = 0;
    for (int i = 0; i < 64; i++) mask |= (uint64_t)(bytes[i] >= low && bytes[i] <= high) << i;
    return mask;
}

/* How many are at least `bound`, which is not 0. */
INLINE uint32_t simd_count_from(const uint8_t *bytes, uint8_t bound) {
    uint8_t count = 0;
    for (int i = 0; i < 64; i++) count += bytes[i] >= bound;
    return count;
}
