/* Hooks of crc.c. */

/* Whether simd_step8 may be called on this CPU. */
INLINE bool simd_has_step8(void) { return false; }

/* Advances `crc` over eight bytes. */
INLINE uint32_t simd_step8(uint32_t crc, uint64_t bytes) { return crc; }

/* Advances `crc` over any leading part of the `n` bytes at `p`, and takes that part off them. */
INLINE void simd_update(uint32_t *crc, const uint8_t **p, size_t *n) {}
