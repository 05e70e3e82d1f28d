/* Multiplies the even words and then the odd ones, which compilers would unpack instead. */

INLINE size_t simd_weigh(const uint8_t *words, const uint32_t *weights, size_t n, uint64_t *sum) {
    __m256i evens = _mm256_setzero_si256(), odds = evens;
    size_t j = 0;
    for (; j + 16 <= n; j += 16) {
        prefetch(words + 4 * j, 4096, 1);
        UNROLL for (size_t k = j; k < j + 16; k += 8) {
            const __m256i x = _mm256_loadu_si256((const void *)(words + 4 * k));
            const __m256i by = _mm256_loadu_si256((const void *)(weights + k));
            evens = _mm256_add_epi64(evens, _mm256_mul_epu32(x, by));
            odds = _mm256_add_epi64(
                odds, _mm256_mul_epu32(_mm256_srli_epi64(x, 32), _mm256_srli_epi64(by, 32)));
        }
    }
    uint64_t lanes[4];
    _mm256_storeu_si256((void *)lanes, _mm256_add_epi64(evens, odds));
    *sum += lanes[0] + lanes[1] + lanes[2] + lanes[3];
    return j;
}
