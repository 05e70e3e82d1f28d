/* The tiled DCT and the seeded Hadamard rotation, with every sum in the order of the spec. */
#ifndef real
#include "philox.h"

enum { ROWS = 4, VECTORS = VECTOR_BYTES == 64 ? 4 : 2 };
/* The scratch starts at a cache line, and no item is smaller than a byte. */
enum { ALIGNMENT = 64 };

typedef struct {
    size_t columns, top, bottom, left, right, height, width;
} tiling;

#define TEMPLATE "transforms.c"
#include "each_real.h"

/* A copy of a tile, and its first product. */
size_t gw_tile_products_scratch(size_t tile_height, size_t tile_width) {
    return 2 * tile_height * tile_width + ALIGNMENT;
}

int64_t gw_tile_products(reals_out matrix, size_t columns, size_t top, size_t bottom, size_t left,
                         size_t right, size_t tile_height, size_t tile_width, reals_in left_basis,
                         reals_in right_basis, reals_out scratch) {
    const size_t h = tile_height, w = tile_width;
    REQUIRE(columns && bottom <= matrix.n / columns && right <= columns);
    REQUIRE(h && w && h <= 256 && w <= 256 && left_basis.n == h * h && right_basis.n == w * w);
    REQUIRE(scratch.n >= gw_tile_products_scratch(h, w));
    const tiling t = {columns, MIN(top, bottom), bottom, MIN(left, right), right, h, w};
    return BY_REAL(matrix.item, tile_products, matrix.data, t, left_basis.data, right_basis.data,
                   scratch.data);
}

int64_t gw_hadamard(reals_out values, size_t order) {
    REQUIRE(order <= 20);
    return BY_REAL(values.item, hadamard, values.data, values.n, order);
}

void gw_flip_signs(reals_out values, uint64_t seed) {
    BY_REAL(values.item, flip_signs, values.data, values.n, seed);
}

#else

typedef real R(vector) __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));

/* out = p q, where p is h by `inner` and q is `inner` by w. Each has its own stride. */
static void R(multiply)(const real *p, size_t p_stride, const real *q, size_t q_stride, size_t h,
                        size_t inner, size_t w, real *out, size_t out_stride) {
    const size_t lanes = VECTOR_BYTES / sizeof(real), panel = VECTORS * lanes;
    const size_t whole_h = h - h % ROWS, whole_w = w - w % panel;
    for (size_t y = 0; y < whole_h; y += ROWS) {
        for (size_t x = 0; x < whole_w; x += panel) {
            R(vector) sums[ROWS][VECTORS];
            UNROLL for (size_t k = 0; k < ROWS * VECTORS; k++) sums[k / VECTORS][k % VECTORS] =
                (R(vector)){0};
            for (size_t u = 0; u < inner; u++) {
                const R(vector) *row = (const R(vector) *)(q + u * q_stride + x);
                UNROLL for (size_t r = 0; r < ROWS; r++) {
                    UNROLL for (size_t v = 0; v < VECTORS; v++) sums[r][v] +=
                        p[(y + r) * p_stride + u] * row[v];
                }
            }
            UNROLL for (size_t r = 0; r < ROWS; r++) {
                UNROLL for (size_t v = 0; v < VECTORS;
                            v++)((R(vector) *)(out + (y + r) * out_stride + x))[v] = sums[r][v];
            }
        }
    }
    for (size_t y = 0; y < h; y++) {
        const size_t from = y < whole_h ? whole_w : 0;
        real *restrict row = out + y * out_stride;
        for (size_t x = from; x < w; x++) row[x] = 0;
        for (size_t u = 0; from < w && u < inner; u++)
            for (size_t x = from; x < w; x++) row[x] += p[y * p_stride + u] * q[u * q_stride + x];
    }
}

static int64_t R(tile_products)(real *matrix, tiling t, const real *left_basis,
                                const real *right_basis, real *scratch) {
    const size_t columns = t.columns, h = t.height, w = t.width;
    /* A tile's rows lie a stride apart that maps them to few cache sets, so it is copied out. */
    real *copy = scratch + (0 - (uintptr_t)scratch) % ALIGNMENT / sizeof(real);
    real *half = copy + h * w;
    for (size_t y = t.top; y + h <= t.bottom; y += h) {
        for (size_t x = t.left; x + w <= t.right; x += w) {
            real *tile = matrix + y * columns + x;
            for (size_t r = 0; r < h; r++) {
                memcpy(copy + r * w, tile + r * columns, w * sizeof(real));
                prefetch(tile + r * columns, w * sizeof(real), w * sizeof(real));
            }
            R(multiply)(left_basis, h, copy, w, h, h, w, half, w);
            R(multiply)(half, w, right_basis, w, h, w, w, tile, columns);
        }
    }
    return 0;
}

INLINE void R(butterflies)(real *x, size_t n, const size_t h) {
    for (size_t from = 0; from < n; from += 2 * h) {
        NO_OVERLAP for (size_t i = from; i < from + h; i++) {
            real u = x[i], v = x[i + h];
            x[i] = u + v;
            x[i + h] = u - v;
        }
    }
}

/* Halves first, so that the early stages run in cache; each value sees the same operations. */
static void R(hadamard_block)(real *x, size_t n) {
    if (n > 4096) {
        R(hadamard_block)(x, n / 2);
        R(hadamard_block)(x + n / 2, n / 2);
        R(butterflies)(x, n, n / 2);
        return;
    }
    /* Constant distances let the compiler use shuffles where a pair lies within one vector. */
    if (n > 1) R(butterflies)(x, n, 1);
    if (n > 2) R(butterflies)(x, n, 2);
    if (n > 4) R(butterflies)(x, n, 4);
    if (n > 8) R(butterflies)(x, n, 8);
    if (n > 16) R(butterflies)(x, n, 16);
    for (size_t h = 32; h < n; h *= 2) R(butterflies)(x, n, h);
}

static int64_t R(hadamard)(real *x, size_t count, size_t order) {
    for (size_t left = count, n = (size_t)1 << order; left; x += n, left -= n) {
        while (n > left) n /= 2;
        R(hadamard_block)(x, n);
        const real scale = (real)sqrt(1 / (double)n);
        for (size_t i = 0; i < n; i++) x[i] *= scale;
    }
    return 0;
}

static void R(flip_signs)(real *values, size_t n, uint64_t seed) {
    uint32_t words[PHILOX_BATCH];
    for (size_t from = 0; from < n; from += 32) {
        if (from / 32 % PHILOX_BATCH == 0) philox(seed, from / 32, words);
        const uint32_t signs = words[from / 32 % PHILOX_BATCH], run = (uint32_t)MIN(n - from, 32);
        real *x = values + from;
        for (uint32_t i = 0; i < run; i++)
            x[i] = R(from_bits)(R(bits)(x[i]) ^ (word)(signs >> i & 1) << (8 * sizeof(real) - 1));
    }
}

#endif
