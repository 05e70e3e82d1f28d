/* Hooks of survey.c. */

/* Does what blend_run does for some leading values, with stores to `out` that pass the cache. Gives
 * how many it did. */
INLINE size_t simd_blend_past_cache(const float *x, float factor, const float *y, size_t n,
                                    float *run, float *out) {
    return 0;
}

/* Makes those stores visible to other threads. */
INLINE void simd_finish_stores(void) {}
