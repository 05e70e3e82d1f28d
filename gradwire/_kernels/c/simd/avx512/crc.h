/* CRC-32C by carry-less multiplication, 256 bytes at a time. */

INLINE bool simd_has_step8(void) { return true; }

INLINE uint32_t simd_step8(uint32_t crc, uint64_t bytes) {
    return (uint32_t)_mm_crc32_u64(crc, bytes);
}

INLINE __m512i fold(__m512i x, int distance, __m512i next) {
    __m512i by = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)gw_crc_fold[distance]));
    return _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(x, by, 0),
                                     _mm512_clmulepi64_epi128(x, by, 0x11), next, 0x96);
}

/* Folds a positive multiple of 256 bytes into 64 that have the same CRC. */
static uint32_t fold_blocks(uint32_t crc, const uint8_t *p, size_t n) {
    __m512i x[4];
    UNROLL for (int v = 0; v < 4; v++) x[v] = _mm512_loadu_si512(p + 64 * v);
    x[0] = _mm512_xor_si512(x[0], _mm512_maskz_set1_epi32(1, (int)crc));
    for (size_t at = 256; at < n; at += 256) {
        prefetch(p + at, 4096, 256);
        UNROLL for (int v = 0; v < 4; v++) x[v] =
            fold(x[v], 0, _mm512_loadu_si512(p + at + 64 * v));
    }
    uint64_t rest[8];
    _mm512_storeu_si512(rest, fold(fold(fold(x[0], 1, x[1]), 1, x[2]), 1, x[3]));
    crc = 0;
    for (int i = 0; i < 8; i++) crc = simd_step8(crc, rest[i]);
    return crc;
}

INLINE void simd_update(uint32_t *crc, const uint8_t **p, size_t *n) {
    if (*n >= 512) {
        *crc = fold_blocks(*crc, *p, *n - *n % 256);
        *p += *n - *n % 256;
        *n %= 256;
    }
}
