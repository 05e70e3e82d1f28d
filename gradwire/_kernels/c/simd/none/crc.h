/* Hooks of crc.c. */

/* Advances `crc` over eight bytes. Gives whether it did. */
INLINE bool simd_step8(uint32_t *crc, uint64_t bytes) { return false; }

/* Advances `crc` over any leading part of the `n` bytes at `p`, and takes that part off them. */
INLINE void simd_update(uint32_t *crc, const uint8_t **p, size_t *n) {}
