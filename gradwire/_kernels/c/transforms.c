/* The tiled DCT and the seeded Hadamard rotation, with every sum in the order of the spec. */
#ifndef real
#include "philox.h"

enum { ROWS = 4, VECTORS = VECTOR_BYTES == 64 ? 4 : 2 };

#define TEMPLATE "transforms.c"
#include "each_real.h"

/* tile_products(values, columns, top, bottom, left, right, height, width, L, R, scratch)
 * Each tile X of that part of the matrix becomes (L X) R. */
KERNEL(tile_products) { return BY_REAL(a[0].item, tile_products); }

/* hadamard(values, order) */
KERNEL(hadamard) { return BY_REAL(a[0].item, hadamard); }

/* flip_signs(values, seed) */
KERNEL(flip_signs) { return BY_REAL(a[0].item, flip_signs); }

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

static int64_t R(tile_products)(const gw_arg *a) {
    const size_t columns = a[1].i, top = a[2].i, bottom = a[3].i, left = a[4].i, right = a[5].i;
    const size_t h = a[6].i, w = a[7].i;
    REQUIRE(columns && bottom <= a[0].n / columns && right <= columns && h && w && h <= 256 &&
            w <= 256);
    REQUIRE(a[8].item == sizeof(real) && a[9].item == sizeof(real) && a[10].item == sizeof(real));
    REQUIRE(a[8].n == h * h && a[9].n == w * w && a[10].n >= 2 * h * w + 64);
    /* A tile's rows lie a stride apart that maps them to few cache sets, so it is copied out. */
    real *copy = (real *)a[10].data + (0 - (uintptr_t)a[10].data) % 64 / sizeof(real);
    real *half = copy + h * w;
    for (size_t y = MIN(top, bottom); y + h <= bottom; y += h) {
        for (size_t x = MIN(left, right); x + w <= right; x += w) {
            real *tile = (real *)a[0].data + y * columns + x;
            for (size_t r = 0; r < h; r++) {
                memcpy(copy + r * w, tile + r * columns, w * sizeof(real));
                prefetch(tile + r * columns, w * sizeof(real), w * sizeof(real));
            }
            R(multiply)(a[8].data, h, copy, w, h, h, w, half, w);
            R(multiply)(half, w, a[9].data, w, h, w, w, tile, columns);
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

static int64_t R(hadamard)(const gw_arg *a) {
    REQUIRE(a[1].i <= 20);
    real *x = a[0].data;
    for (size_t left = a[0].n, n = (size_t)1 << a[1].i; left; x += n, left -= n) {
        while (n > left) n /= 2;
        R(hadamard_block)(x, n);
        const real scale = (real)sqrt(1 / (double)n);
        for (size_t i = 0; i < n; i++) x[i] *= scale;
    }
    return 0;
}

static int64_t R(flip_signs)(const gw_arg *a) {
    uint32_t words[PHILOX_BATCH];
    for (size_t from = 0, n = a[0].n; from < n; from += 32) {
        if (from / 32 % PHILOX_BATCH == 0) philox(a[1].i, from / 32, words);
        const uint32_t signs = words[from / 32 % PHILOX_BATCH], run = (uint32_t)MIN(n - from, 32);
        real *x = (real *)a[0].data + from;
        for (uint32_t i = 0; i < run; i++)
            x[i] = R(from_bits)(R(bits)(x[i]) ^ (word)(signs >> i & 1) << (8 * sizeof(real) - 1));
    }
    return 0;
}

#endif
