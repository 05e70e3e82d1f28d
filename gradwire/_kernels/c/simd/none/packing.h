/* Hooks of packing.c. */

/* Writes leading one-byte symbols to an empty writer. Gives how many: a multiple of 8. */
INLINE size_t simd_pack(const uint8_t *symbols, size_t n, unsigned width, bit_writer *w) {
    return 0;
}
