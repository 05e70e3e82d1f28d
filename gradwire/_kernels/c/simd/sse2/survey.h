/* Streaming stores. Wider ones would need more alignment than NumPy gives, and be no faster. */

INLINE size_t simd_blend_past_cache(const float *x, float factor, const float *y, size_t n,
                                    float *run, float *out) {
    /* A cache line that gets both kinds of store is slow. */
    if ((uintptr_t)out % 16 || n % 4) return 0;
    UNROLL for (size_t i = 0; i < n; i += 4) {
        const __m128 sum = _mm_loadu_ps(x + i) * factor + _mm_loadu_ps(y + i);
        _mm_storeu_ps(run + i, sum), _mm_stream_ps(out + i, sum);
    }
    return n;
}

INLINE void simd_finish_stores(void) { _mm_sfence(); }
