/* CRC-32C by the instruction for it, on the CPUs that have it. */

INLINE bool simd_has_step8(void) { return gw_has_arm_crc; }

INLINE uint32_t simd_step8(uint32_t crc, uint64_t bytes) {
#if defined(__ARM_FEATURE_CRC32)
    __asm__("crc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(bytes));
#else
    /* Volatile, so that it is never moved ahead of the question whether the CPU has it. */
    __asm__ volatile(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(bytes));
#endif
    return crc;
}

INLINE void simd_update(uint32_t *crc, const uint8_t **p, size_t *n) {}
