/* Hooks of classes.h. */

/* Bit i says whether byte i of these 64 is at least `bound`, which is not 0. */
INLINE uint64_t simd_at_least(const uint8_t *bytes, uint8_t bound) {
    uint64_t mask = 0;
    for (int i = 0; i < 64; i++) mask |= (uint64_t)(bytes[i] >= bound) << i;
    return mask;
}
