/* CRC-32C by the instruction for it. */

INLINE bool simd_has_step8(void) { return true; }

INLINE uint32_t simd_step8(uint32_t crc, uint64_t bytes) {
    return (uint32_t)_mm_crc32_u64(crc, bytes);
}

INLINE void simd_update(uint32_t *crc, const uint8_t **p, size_t *n) {}
