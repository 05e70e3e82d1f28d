/* Selection by magnitude. Values are compared by their keys, under which infinity and NaN are the
 * largest, so that a selection never hides them.
 */
#ifndef real
#include "kernel.h"
#include "tables.h"

/* Offsets are found for this many values at a time, and then followed while those are in L1. */
enum { RUN = 2048, SPARE = 16 };

#define TEMPLATE "select.c"
#include "each_real.h"

/* collect(values, least key, start, positions, kept) -> how many values have at least that key */
KERNEL(collect) { return BY_REAL(a[0].item, collect); }

/* keep_largest(positions, values, k) -> the least key kept. Compacts both arrays in place. */
KERNEL(keep_largest) { return BY_REAL(a[1].item, keep_largest); }

/* mark_tiles(values, columns, tile height, tile width, k, scratch, zeroed bitmap)
 * Marks the k largest of each tile; a ragged one gets its share, and zeros are left out. */
KERNEL(mark_tiles) { return BY_REAL(a[0].item, mark_tiles); }

#else

/* The offsets of those of n <= RUN values whose key is at least `least`. */
INLINE size_t R(offsets)(const real *x, size_t n, sword least, uint32_t *offsets) {
    size_t count = 0, i = 0;
#if defined(GW_AVX512)
    __m512i places = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    for (; sizeof(real) == 4 && i + 16 <= n; i += 16) {
        prefetch(x + i, 8192, 1);
        __m512i keys = _mm512_and_si512(_mm512_loadu_si512(x + i), _mm512_set1_epi32(0x7FFFFFFF));
        __mmask16 mask = _mm512_cmpge_epi32_mask(keys, _mm512_set1_epi32((int)least));
        _mm512_storeu_si512(offsets + count, _mm512_maskz_compress_epi32(mask, places));
        places = _mm512_add_epi32(places, _mm512_set1_epi32(16));
        count += (size_t)__builtin_popcount(mask);
    }
#elif defined(GW_AVX2)
    for (; sizeof(real) == 4 && i + 8 <= n; i += 8) {
        prefetch(x + i, 8192, 1);
        __m256i keys = _mm256_and_si256(_mm256_loadu_si256((const void *)(x + i)),
                                        _mm256_set1_epi32(0x7FFFFFFF));
        __m256i passed = _mm256_cmpgt_epi32(keys, _mm256_set1_epi32((int)least - 1));
        unsigned mask = (unsigned)_mm256_movemask_ps(_mm256_castsi256_ps(passed));
        __m256i places = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)gw_set_bits[mask]));
        _mm256_storeu_si256((void *)(offsets + count),
                            _mm256_add_epi32(places, _mm256_set1_epi32((int)i)));
        count += (size_t)__builtin_popcount(mask);
    }
#endif
    /* Flags vectorize anywhere, and a multiplication gathers eight of them into a mask. */
    for (; i + 64 <= n; i += 64) {
        uint8_t flags[64];
        uint64_t mask = 0;
        prefetch(x + i, 8192, 64 * sizeof(real));
        for (size_t k = 0; k < 64; k++) flags[k] = R(key)(x[i + k]) >= least;
        for (size_t k = 0; k < 8; k++)
            mask |= load(8, flags, k) * 0x0102040810204080 >> 56 << 8 * k;
        for (; mask; mask &= mask - 1)
            offsets[count++] = (uint32_t)i + (uint32_t)__builtin_ctzll(mask);
    }
    for (; i < n; i++) {
        offsets[count] = (uint32_t)i;
        count += R(key)(x[i]) >= least;
    }
    return count;
}

static int64_t R(collect)(const gw_arg *a) {
    const size_t n = a[0].n, start = a[2].i;
    uint64_t *restrict positions = a[3].data;
    real *restrict kept = a[4].data;
    REQUIRE(a[1].i <= MAGNITUDE_MASK && a[3].item == 8 && a[4].item == sizeof(real));
    REQUIRE(a[3].n >= n && a[4].n >= n);
    size_t filled = 0;
    for (size_t from = 0; from < n; from += RUN) {
        const real *x = (const real *)a[0].data + from;
        uint32_t offsets[RUN + SPARE];
        size_t count = R(offsets)(x, MIN(n - from, RUN), (sword)a[1].i, offsets);
        for (size_t i = 0; i < count; i++) positions[filled + i] = start + from + offsets[i];
        for (size_t i = 0; i < count; i++) kept[filled + i] = x[offsets[i]];
        filled += count;
    }
    return (int64_t)filled;
}

INLINE size_t R(count_at_least)(const real *x, size_t n, sword least) {
    size_t total = 0;
    for (size_t from = 0; from < n; from += 1u << 30) {
        word count = 0;
        for (size_t i = from, end = MIN(n, from + (1u << 30)); i < end; i++)
            count += R(key)(x[i]) >= least;
        total += count;
    }
    return total;
}

/* The k largest are those above `key`, and the first `ties` of those equal to it. */
typedef struct {
    sword key;
    size_t ties;
} R(cut);

/* Searches the keys by counting, which vectorizes as no partition or histogram does. A step
 * interpolates on the logarithm of the counts, unless the one before failed to halve them. */
static R(cut) R(find_cut)(const real *x, size_t n, size_t k, sword guess) {
    sword low = (sword)MAGNITUDE_MASK, high = 0;
    for (size_t i = 0; i < n; i++) {
        low = MIN(low, R(key)(x[i]));
        high = MAX(high, R(key)(x[i]));
    }
    /* `enough` values reach `low`, and only `few` are above `high`. */
    size_t enough = n, few = 0;
    for (bool halved = true; low < high && enough > k; guess = 0) {
        double part = 0.5;
        if (halved) {
            double top = bits_f32((float)enough + 0.5f), bottom = bits_f32((float)few + 0.5f);
            part = (top - bits_f32((float)k + 0.5f)) / (top - bottom + 1);
        }
        if (guess <= low || guess > high)
            guess = low + 1 + (sword)(part * (double)(high - low - 1));
        guess = MIN(guess, high);
        size_t count = R(count_at_least)(x, n, guess), before = enough - few;
        if (count >= k) {
            low = guess, enough = count;
        } else {
            high = guess - 1, few = count;
        }
        halved = !halved || 2 * (enough - few) <= before;
    }
    return (R(cut)){low, k - few};
}

static int64_t R(keep_largest)(const gw_arg *a) {
    uint64_t *positions = a[0].data;
    real *x = a[1].data;
    const size_t n = a[1].n, k = a[2].i;
    REQUIRE(a[0].item == 8 && a[0].n == n && k && k <= n);
    R(cut) cut = R(find_cut)(x, n, k, 0);
    size_t filled = 0;
    for (size_t i = 0; i < n; i++) {
        real value = x[i];
        bool keep = R(key)(value) >= cut.key;
        if (!LIKELY(R(key)(value) != cut.key)) keep = cut.ties && cut.ties--;
        positions[filled] = positions[i];
        x[filled] = value;
        filled += keep;
    }
    return cut.key;
}

static int64_t R(mark_tiles)(const gw_arg *a) {
    const real *x = a[0].data;
    const size_t columns = a[1].i, height = a[2].i, width = a[3].i, k = a[4].i;
    real *tile = a[5].data;
    uint8_t *bitmap = a[6].data;
    REQUIRE(columns && a[0].n % columns == 0 && bytes_of(a[6]) >= (a[0].n + 7) / 8);
    REQUIRE(height && width && height <= UINT32_MAX / width && k && k <= height * width);
    const size_t rows = a[0].n / columns, area = height * width;
    REQUIRE(a[5].item == sizeof(real) && a[5].n >= MIN(height, rows) * MIN(width, columns));
    R(cut) cut = {0, 0};
    for (size_t top = 0; top < rows; top += height) {
        for (size_t left = 0; left < columns; left += width) {
            const size_t h = MIN(height, rows - top), w = MIN(width, columns - left), n = h * w;
            const size_t corner = top * columns + left;
            for (size_t y = 0; y < h; y++) {
                memcpy(tile + y * w, x + corner + y * columns, w * sizeof(real));
                prefetch(x + corner + y * columns, w * sizeof(real), w * sizeof(real));
            }
            cut = R(find_cut)(tile, n, (k * n + area - 1) / area, cut.key);
            for (size_t from = 0; from < n; from += RUN) {
                uint32_t offsets[RUN + SPARE];
                size_t count =
                    R(offsets)(tile + from, MIN(n - from, RUN), MAX(cut.key, 1), offsets);
                for (size_t i = 0; i < count; i++) {
                    uint32_t offset = (uint32_t)from + offsets[i];
                    if (R(key)(tile[offset]) == cut.key && !(cut.ties && cut.ties--)) continue;
                    size_t at = corner + offset / (uint32_t)w * columns + offset % (uint32_t)w;
                    bitmap[at / 8] |= (uint8_t)(1 << at % 8);
                }
            }
        }
    }
    return 0;
}

#endif
