/* The `lowrank` block: an integer matrix product, with its directions packed in pairs. */
#ifndef real
#include "pairs.h"

enum { ROWS = 6, VECTORS = VECTOR_BYTES == 64 ? 4 : 2, PANEL = VECTORS * PAIR_LANES };

/* The most that PANEL is at any level, and the cells that aligning to a cache line may skip. */
enum { WIDEST_PANEL = 64, ALIGNMENT = 16 };

typedef struct {
    const void *weights, *left, *right;
    size_t rank, rows, columns;
} factors;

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

/* For each pair of directions, the right factor in whole panels, and ROWS of the left. */
size_t gw_lowrank_expand_scratch(size_t rank, size_t columns) {
    return (rank + 1) / 2 * (columns + WIDEST_PANEL + ROWS) + ALIGNMENT;
}

int64_t gw_lowrank_expand(items_in weights, items_in left, items_in right, bytes_in scale,
                          size_t first_row, reals_in onto, reals_out sum, u32_out scratch) {
    const size_t rank = weights.n;
    REQUIRE(rank && weights.item == 2 && left.item == 2 && right.item == 2 && right.n >= rank);
    const size_t length = left.n / rank, columns = right.n / rank, rows = sum.n / columns;
    REQUIRE(sum.n % columns == 0 && first_row <= length && rows <= length - first_row);
    REQUIRE((!onto.n || onto.n == sum.n) && scratch.n >= gw_lowrank_expand_scratch(rank, columns));
    if (!rows) return 0;
    REQUIRE(scale.n == sum.item);
    const factors f = {weights.data, left.data, right.data, rank, length, columns};
    return BY_REAL(sum.item, expand, f, scale.data, first_row, rows, onto.n ? onto.data : NULL,
                   sum.data, scratch.data);
}

#else

static int64_t R(expand)(factors f, const void *scale_bytes, size_t first, size_t rows,
                         const real *onto, real *sum, uint32_t *scratch) {
    const size_t rank = f.rank, pairs = (rank + 1) / 2, columns = f.columns;
    const real scale = R(from_bits)((word)load(sizeof(real), scale_bytes, 0));
    uint32_t *right = scratch + (0 - (uintptr_t)scratch) % 64 / 4;
    uint32_t *left = right + pairs * (columns + WIDEST_PANEL);
    for (size_t x = 0; x < columns; x += PANEL)
        pack_factor(f.right, NULL, rank, columns, x, MIN(columns - x, PANEL), PANEL,
                    right + pairs * x);
    for (size_t y = 0; y < rows; y += ROWS) {
        const size_t h = MIN(rows - y, ROWS);
        pack_factor(f.left, f.weights, rank, f.rows, first + y, h, ROWS, left);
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
