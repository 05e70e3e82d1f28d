/* The `lowrank` block: an integer matrix product, with its directions packed in pairs. */
#ifndef real
#include "pairs.h"

enum { ROWS = 6, VECTORS = VECTOR_BYTES == 64 ? 4 : 2, PANEL = VECTORS * PAIR_LANES };

/* A ROWS by PANEL piece of the product. Meanwhile it fetches as much from each address in `next`.
 */
INLINE void multiply(const uint32_t *left, const uint32_t *right, size_t pairs,
                     const uintptr_t next[2], const size_t bytes, uint32_t out[ROWS][PANEL]) {
    pair_vector sums[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = (pair_vector){0};
    }
    for (size_t at = 128 * pairs; at < bytes; at += 128)
        UNROLL for (int n = 0; n < 2; n++) prefetch((const void *)next[n], at, 128);
    for (size_t k = 0; k < pairs; k++) {
        UNROLL for (int n = 0; n < 2; n++) if (128 * k < bytes)
            prefetch((const void *)next[n], 128 * k, 128);
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = add_pairs(
                sums[r][v], left[k * ROWS + r], ((const pair_vector *)(right + k * PANEL))[v]);
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < VECTORS; v++)((pair_vector *)out[r])[v] = sums[r][v];
    }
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
            const size_t ahead = ((y + ROWS) * columns + x * ROWS) * sizeof(real);
            const uintptr_t next[2] = {(uintptr_t)sum + ahead,
                                       (uintptr_t)(onto ? onto : sum) + ahead};
            multiply(left, right + pairs * x, pairs, next, ROWS * PANEL * sizeof(real), piece);
            for (size_t r = 0, at = y * columns + x; r < h; r++, at += columns) {
                NO_OVERLAP for (size_t i = 0; i < w; i++) sum[at + i] =
                    R(clamp)((onto ? onto[at + i] : 0) + (real)(int32_t)piece[r][i] * scale);
            }
        }
    }
    return 0;
}

#endif
