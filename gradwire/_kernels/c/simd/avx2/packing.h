/* Packs one-bit symbols, 32 at a time. */

INLINE size_t simd_pack(const uint8_t *symbols, size_t n, unsigned width, bit_writer *w) {
    size_t i = 0;
    for (; width == 1 && i + 32 <= n && w->at + 8 <= w->size; i += 32, w->at += 4) {
        __m256i bytes = _mm256_loadu_si256((const void *)(symbols + i));
        store(4, w->data + w->at, 0, (uint32_t)_mm256_movemask_epi8(_mm256_slli_epi16(bytes, 7)));
    }
    return i;
}
