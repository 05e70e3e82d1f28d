/* Hooks of checks.c. */

/* Adds leading words times their weights to `sum`, and gives how many it took. */
INLINE size_t simd_weigh(const uint8_t *words, const uint32_t *weights, size_t n, uint64_t *sum) {
    return 0;
}
