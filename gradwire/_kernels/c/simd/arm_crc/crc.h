/* CRC-32C by the instruction for it. */

INLINE bool simd_step8(uint32_t *crc, uint64_t bytes) {
    *crc = __crc32cd(*crc, bytes);
    return true;
}

INLINE void simd_update(uint32_t *crc, const uint8_t **p, size_t *n) {}
