/* The `lowrank` block: an integer matrix product, so any order of summing gives the same bits.
 * Directions are packed in pairs, which is how the 16-bit multiply-add instructions take them.
 */
#ifndef real
#include "kernel.h"

enum { ROWS = 6, PANEL = VECTOR_BYTES == 64 ? 64 : 16 };

INLINE uint32_t pair(uint32_t first, uint32_t second) { return (first & 0xFFFF) | second << 16; }

/* A ROWS by PANEL piece of the product. */
INLINE void multiply(const uint32_t *left, const uint32_t *right, size_t pairs,
                     uint32_t out[ROWS][PANEL]) {
#if defined(GW_AVX512)
    __m512i sums[ROWS][4];
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < 4; v++) sums[r][v] = _mm512_setzero_si512();
    }
    for (size_t k = 0; k < pairs; k++) {
        __m512i b[4];
        UNROLL for (int v = 0; v < 4; v++) b[v] = _mm512_loadu_si512(right + k * PANEL + 16 * v);
        UNROLL for (int r = 0; r < ROWS; r++) {
            __m512i factor = _mm512_set1_epi32((int)left[k * ROWS + r]);
            /* Given the intrinsic, GCC copies every sum to another register and back. */
            UNROLL for (int v = 0; v < 4; v++) __asm__("vpdpwssd %2, %1, %0" : "+v"(sums[r][v]) :
                                                       "v"(factor), "v"(b[v]));
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < 4; v++) _mm512_storeu_si512(out[r] + 16 * v, sums[r][v]);
    }
#elif defined(GW_AVX2)
    __m256i sums[ROWS][2];
    UNROLL for (int r = 0; r < ROWS; r++) sums[r][0] = sums[r][1] = _mm256_setzero_si256();
    for (size_t k = 0; k < pairs; k++) {
        UNROLL for (int r = 0; r < ROWS; r++) {
            __m256i factor = _mm256_set1_epi32((int)left[k * ROWS + r]);
            UNROLL for (int v = 0; v < 2; v++) {
                __m256i b = _mm256_loadu_si256((const void *)(right + k * PANEL + 8 * v));
                sums[r][v] = _mm256_add_epi32(sums[r][v], _mm256_madd_epi16(factor, b));
            }
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < 2; v++)
            _mm256_storeu_si256((void *)(out[r] + 8 * v), sums[r][v]);
    }
#else
    memset(out, 0, ROWS * sizeof *out);
    for (size_t k = 0; k < pairs; k++) {
        int16_t even[PANEL], odd[PANEL];
        for (int x = 0; x < PANEL; x++) {
            even[x] = (int16_t)right[k * PANEL + x];
            odd[x] = (int16_t)(right[k * PANEL + x] >> 16);
        }
        for (int r = 0; r < ROWS; r++) {
            int16_t u = (int16_t)left[k * ROWS + r], v = (int16_t)(left[k * ROWS + r] >> 16);
            _Pragma("GCC unroll 1") for (int x = 0; x < PANEL; x++) out[r][x] +=
                (uint32_t)(u * even[x]) + (uint32_t)(v * odd[x]);
        }
    }
#endif
}

/* Packs `count` places of a factor, from place `from`, into `width` places a pair. */
INLINE void pack_factor(const void *codes, const void *weights, size_t rank, size_t length,
                        size_t from, size_t count, const size_t width, uint32_t *restrict out) {
    for (size_t k = 0; k < rank; k += 2, out += width) {
        /* An odd rank pairs its last direction with itself, at weight zero. */
        const size_t next = MIN(k + 1, rank - 1);
        const uint32_t first = weights ? (uint32_t)load(2, weights, k) : 1;
        const uint32_t second = next == k ? 0 : weights ? (uint32_t)load(2, weights, next) : 1;
        for (size_t i = 0; i < count; i++) {
            uint32_t u = (uint32_t)unzigzag32((uint32_t)load(2, codes, k * length + from + i));
            uint32_t v = (uint32_t)unzigzag32((uint32_t)load(2, codes, next * length + from + i));
            out[i] = pair(u * first, v * second);
        }
        for (size_t i = count; i < width; i++) out[i] = 0;
    }
}

#define TEMPLATE "lowrank.c"
#include "each_real.h"

/* lowrank_expand(weights, left, right, scale, first row, onto, sum, scratch)
 * sum = clamp(onto + product) for as many rows as `sum` holds. `onto` may be `sum`, or empty for
 * zeros. `scratch` has ceil(rank / 2) * (columns + 70) + 16 cells. */
KERNEL(lowrank_expand) { return BY_REAL(a[6].item, expand); }

#else

static int64_t R(expand)(const gw_arg *a) {
    const size_t rank = a[0].n, pairs = (rank + 1) / 2, first = a[4].i;
    REQUIRE(rank && a[0].item == 2 && a[1].item == 2 && a[2].item == 2 && a[2].n >= rank);
    const size_t length = a[1].n / rank, columns = a[2].n / rank, rows = a[6].n / columns;
    REQUIRE(a[6].n % columns == 0 && first <= length && rows <= length - first);
    REQUIRE(!a[5].n || (a[5].item == sizeof(real) && a[5].n == a[6].n));
    REQUIRE(a[7].item == 4 && a[7].n >= pairs * (columns + 70) + 16);
    REQUIRE(bytes_of(a[3]) == sizeof(real));
    const real scale = R(from_bits)((word)load(sizeof(real), a[3].data, 0));
    const real *onto = a[5].n ? a[5].data : NULL;
    real *sum = a[6].data;
    uint32_t *right = (uint32_t *)a[7].data + (0 - (uintptr_t)a[7].data) % 64 / 4;
    uint32_t *left = right + pairs * (columns + 64);
    for (size_t x = 0; x < columns; x += PANEL)
        pack_factor(a[2].data, NULL, rank, columns, x, MIN(columns - x, PANEL), PANEL,
                    right + pairs * x);
    for (size_t y = 0; y < rows; y += ROWS) {
        const size_t h = MIN(rows - y, ROWS);
        pack_factor(a[1].data, a[0].data, rank, length, first + y, h, ROWS, left);
        for (size_t x = 0; x < columns; x += PANEL) {
            _Alignas(64) uint32_t piece[ROWS][PANEL];
            const size_t w = MIN(columns - x, PANEL);
            /* The next rows arrive from memory while these are multiplied. */
            size_t ahead = ((y + ROWS) * columns + x * ROWS) * sizeof(real);
            prefetch(sum, ahead, ROWS * w * sizeof(real));
            if (onto && onto != sum) prefetch(onto, ahead, ROWS * w * sizeof(real));
            multiply(left, right + pairs * x, pairs, piece);
            for (size_t r = 0, at = y * columns + x; r < h; r++, at += columns) {
                NO_OVERLAP for (size_t i = 0; i < w; i++) sum[at + i] =
                    R(clamp)((onto ? onto[at + i] : 0) + (real)(int32_t)piece[r][i] * scale);
            }
        }
    }
    return 0;
}

#endif
