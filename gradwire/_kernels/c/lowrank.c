/* The `lowrank` block: an integer matrix product, with its directions packed in pairs. */
#ifndef real
#include "pairs.h"

enum { ROWS = 6, VECTORS = VECTOR_BYTES == 64 ? 4 : 2, PANEL = VECTORS * PAIR_LANES };

/* The left factor is packed for this many rows at a time, and those that are not zero are kept. */
enum { BAND = 16 * ROWS };

/* SSE2 cannot fill a vector from one cell as it loads, so the left factor has each several times.
 */
enum { COPIES = VECTOR_BYTES == 16 ? PAIR_LANES : 1 };

/* The most that PANEL and COPIES are at any level, and the cells that aligning may skip. */
enum { WIDEST_PANEL = 64, MOST_COPIES = 4, ALIGNMENT = 16 };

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
    /* Only the widest pieces have more lines than can be asked for at once. */
    const bool gradual = VECTOR_BYTES == 64;
    for (size_t at = gradual ? 128 * pairs : 0; at < bytes; at += 128)
        UNROLL for (int n = 0; n < 2; n++)
            prefetch((const void *)next[n], at, MIN(bytes - at, 128));
    for (size_t k = 0; k < pairs; k++) {
        UNROLL for (int n = 0; n < 2; n++) if (gradual && 128 * k < bytes)
            prefetch((const void *)next[n], 128 * k, 128);
        UNROLL for (int r = 0; r < ROWS; r++) {
            const uint32_t *cell = left + (k * ROWS + r) * COPIES;
            pair_vector x = (pair_vector){0} + *cell;
            if (COPIES > 1) x = *(const pair_vector *)cell;
            UNROLL for (int v = 0; v < VECTORS; v++) {
                sums[r][v] =
                    add_pair_vectors(sums[r][v], x, ((const pair_vector *)(right + k * PANEL))[v]);
            }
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

/* Leaves zero in `any` just for the places of a packed band that are zero in every direction. */
INLINE void find_live(const uint32_t *restrict band, size_t pairs, uint32_t any[restrict BAND]) {
    memcpy(any, band, BAND * sizeof *any);
    for (size_t k = 1; k < pairs; k++)
        for (size_t i = 0; i < BAND; i++) any[i] |= band[k * BAND + i];
}

/* Makes a place of a band into row `r` of the left factor that `multiply` takes. */
INLINE void take_row(const uint32_t *restrict place, size_t pairs, size_t r,
                     uint32_t *restrict left) {
    for (size_t k = 0; k < pairs; k++)
        for (size_t c = 0; c < COPIES; c++) left[(k * ROWS + r) * COPIES + c] = place[k * BAND];
}

/* Whether few of a sample of the rows have a left factor. */
INLINE bool seems_sparse(factors f, size_t first, size_t rows) {
    enum { SAMPLE = 32, FEW = 4 };
    size_t live = 0;
    for (size_t i = 0; i < SAMPLE && live <= FEW; i++) {
        const size_t y = first + rows / SAMPLE * i;
        uint64_t any = 0;
        for (size_t k = 0; k < f.rank; k++) any |= load(2, f.left, k * f.rows + y);
        live += any != 0;
    }
    return live <= FEW;
}

#define TEMPLATE "lowrank.c"
#include "each_real.h"

/* For each pair of directions, the right factor in whole panels, and a band and ROWS of the left.
 */
size_t gw_lowrank_expand_scratch(size_t rank, size_t columns) {
    return (rank + 1) / 2 * (columns + WIDEST_PANEL + BAND + ROWS * MOST_COPIES) + ALIGNMENT;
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

INLINE void R(put_piece)(uint32_t piece[ROWS][PANEL], const size_t h, const size_t w, real scale,
                         const size_t starts[ROWS], const real *onto, real *sum) {
    typedef real vector
        __attribute__((vector_size(PAIR_LANES * sizeof(real)), aligned(1), may_alias));
    for (size_t r = 0; r < h; r++) {
        const size_t at = starts[r];
        size_t i = 0;
        for (; i + PAIR_LANES <= w; i += PAIR_LANES) {
            const signed_vector product = (signed_vector) * (pair_vector *)(piece[r] + i);
            *(vector *)(sum + at + i) = (onto ? *(const vector *)(onto + at + i) : (vector){0}) +
                                        __builtin_convertvector(product, vector) * scale;
        }
        NO_OVERLAP for (; i < w; i++) sum[at + i] =
            (onto ? onto[at + i] : 0) + (real)(int32_t)piece[r][i] * scale;
    }
}

/* Writes the `h` rows that begin at `starts`. */
NOT_INLINE void R(put_rows)(const uint32_t *left, const uint32_t *right, size_t pairs,
                            size_t columns, real scale, const size_t starts[ROWS], size_t h,
                            const real *onto, real *sum) {
    for (size_t x = 0; x < columns; x += PANEL) {
        _Alignas(64) uint32_t piece[ROWS][PANEL];
        const size_t w = MIN(columns - x, PANEL);
        const size_t ahead = (starts[h - 1] + columns + x * ROWS) * sizeof(real);
        const uintptr_t next[2] = {(uintptr_t)sum + ahead, (uintptr_t)(onto ? onto : sum) + ahead};
        multiply(left, right + pairs * x, pairs, next, ROWS * PANEL * sizeof(real), piece);
        if (h < ROWS || w < PANEL) {
            R(put_piece)(piece, h, w, scale, starts, onto ? onto + x : NULL, sum + x);
        } else if (onto) {
            R(put_piece)(piece, ROWS, PANEL, scale, starts, onto + x, sum + x);
        } else {
            R(put_piece)(piece, ROWS, PANEL, scale, starts, NULL, sum + x);
        }
    }
    for (size_t r = 0; R(may_overflow)(R(magnitude)(scale) * (real)0x1p31) && r < h; r++)
        for (size_t i = starts[r]; i < starts[r] + columns; i++) sum[i] = R(clamp)(sum[i]);
}

/* Writes values to which the product adds nothing. */
INLINE void R(pass_over)(size_t from, size_t to, const real *onto, real *sum) {
    if (from == to || onto == sum) return;
    if (onto) {
        memmove(sum + from, onto + from, (to - from) * sizeof(real));
    } else {
        memset(sum + from, 0, (to - from) * sizeof(real));
    }
}

static int64_t R(expand)(factors f, const void *scale_bytes, size_t first, size_t rows,
                         const real *onto, real *sum, uint32_t *scratch) {
    const size_t rank = f.rank, pairs = (rank + 1) / 2, columns = f.columns;
    const real scale = R(from_bits)((word)load(sizeof(real), scale_bytes, 0));
    REQUIRE(R(key)(scale) <= R(key)(REAL_MAX));
    uint32_t *right = scratch + (0 - (uintptr_t)scratch) % 64 / 4;
    uint32_t *band = right + pairs * ((columns + PANEL - 1) / PANEL * PANEL);
    uint32_t *left = band + pairs * BAND;
    for (size_t x = 0; x < columns; x += PANEL)
        pack_factor(f.right, NULL, rank, columns, x, MIN(columns - x, PANEL), PANEL,
                    right + pairs * x);
    /* One long fill is several times faster than many short ones. */
    if (onto != sum && seems_sparse(f, first, rows)) {
        R(pass_over)(0, rows * columns, onto, sum);
        onto = sum;
    }
    memset(left, 0, pairs * ROWS * COPIES * sizeof *left);
    size_t starts[ROWS], h = 0, done = 0;
    for (size_t y = 0; y < rows; y += BAND) {
        uint32_t live[BAND];
        pack_factor(f.left, f.weights, rank, f.rows, first + y, MIN(rows - y, BAND), BAND, band);
        find_live(band, pairs, live);
        for (size_t i = 0; i < MIN(rows - y, BAND); i++) {
            if (!live[i]) continue;
            starts[h] = (y + i) * columns;
            R(pass_over)(done, starts[h], onto, sum);
            done = starts[h] + columns;
            take_row(band + i, pairs, h++, left);
            if (h < ROWS) continue;
            R(put_rows)(left, right, pairs, columns, scale, starts, h, onto, sum);
            h = 0;
        }
    }
    if (h) R(put_rows)(left, right, pairs, columns, scale, starts, h, onto, sum);
    R(pass_over)(done, rows * columns, onto, sum);
    return 0;
}

#endif
