/* The encoder's DCT of square tiles. The spec fixes the arithmetic of the inverse only, so this one
 * is a fast transform. It is made of butterflies and rotations alone, which keep errors small.
 */
#ifndef real
#include "kernel.h"

enum { SIDE = 64 };

/* Defines the unscaled DCT-II and DCT-IV of N vectors, in place, from those of H = N / 2.
 * c[i] is cos(pi i / 2 SIDE). */
#define DCT_II(N, H)                                                                               \
    INLINE void R(dct2_##N)(R(vector) * x, const real *c) {                                        \
        R(vector) even[H], odd[H];                                                                 \
        EACH(j, 0, H) even[j] = x[j] + x[N - 1 - j], odd[j] = x[j] - x[N - 1 - j];                 \
        R(dct2_##H)(even, c);                                                                      \
        R(dct4_##H)(odd, c);                                                                       \
        EACH(k, 0, H) x[2 * k] = even[k], x[2 * k + 1] = odd[k];                                   \
    }
#define DCT_IV(N, H)                                                                               \
    INLINE void R(dct4_##N)(R(vector) * x, const real *c) {                                        \
        R(vector) p[H], q[H];                                                                      \
        EACH(j, 0, H) {                                                                            \
            const int angle = (2 * j + 1) * SIDE / (2 * N);                                        \
            const R(vector) u = x[j] * c[SIDE - angle], v = x[N - 1 - j] * c[angle];               \
            p[j] = x[j] * c[angle] + x[N - 1 - j] * c[SIDE - angle];                               \
            q[j] = j % 2 ? u - v : v - u;                                                          \
        }                                                                                          \
        R(dct2_##H)(p, c);                                                                         \
        R(dct2_##H)(q, c);                                                                         \
        x[0] = p[0], x[N - 1] = -q[0];                                                             \
        EACH(k, 1, H) x[2 * k] = p[k] + q[H - k], x[2 * k - 1] = p[k] - q[H - k];                  \
    }
#if defined(__clang__)
#define EACH(i, from, end) UNROLL for (int i = from; i < end; i++)
#else
#define EACH(i, from, end) _Pragma("GCC unroll 64") for (int i = from; i < end; i++)
#endif

#define HOOKS dct.h
#include "simd/hooks.h"

#define TEMPLATE "dct.c"
#include "each_real.h"

int64_t gw_dct_tiles(reals_in values, size_t columns, size_t side, reals_in cosines, double limit,
                     reals_out out) {
    REQUIRE(columns && values.n % columns == 0 && (side == 16 || side == 32 || side == 64));
    REQUIRE(cosines.n == SIDE && out.n == values.n);
    return BY_REAL(values.item, dct_tiles, values.data, values.n, columns, side, cosines.data,
                   limit, out.data);
}

#else

typedef real R(vector) __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));

INLINE void R(dct2_1)(R(vector) * x, const real *c) { (void)x, (void)c; }
INLINE void R(dct4_1)(R(vector) * x, const real *c) { x[0] *= c[SIDE / 2]; }
/* clang-format off */
DCT_II(2, 1) DCT_IV(2, 1)
DCT_II(4, 2) DCT_IV(4, 2)
DCT_II(8, 4) DCT_IV(8, 4)
DCT_II(16, 8) DCT_IV(16, 8)
DCT_II(32, 16) DCT_IV(32, 16)
DCT_II(64, 32)

/* The orthonormal transform of a strip: n rows, one vector wide. */
static void R(dct_strip)(R(vector) *restrict x, size_t n, const real *restrict c) {
    /* clang-format on */
    if (n == 16) R(dct2_16)(x, c);
    if (n == 32) R(dct2_32)(x, c);
    if (n == 64) R(dct2_64)(x, c);
    const real first = (real)sqrt(1 / (double)n), others = (real)sqrt(2 / (double)n);
    x[0] *= first;
    for (size_t k = 1; k < n; k++) x[k] *= others;
}

/* Transposes a square one vector wide, into rows that are `stride` apart. */
INLINE void R(transpose)(const R(vector) * square, real *restrict out, size_t stride) {
    if (sizeof(real) == 4 && simd_transpose((const void *)square, (void *)out, stride)) return;
    const size_t lanes = VECTOR_BYTES / sizeof(real);
    for (size_t y = 0; y < lanes; y++)
        for (size_t x = 0; x < lanes; x++)
            out[y * stride + x] = ((const real *)square)[x * lanes + y];
}

INLINE sword R(copy)(const real *restrict x, size_t n, real *restrict out, sword most) {
    for (size_t i = 0; i < n; i++) {
        out[i] = x[i];
        most = MAX(most, R(key)(x[i]));
    }
    return most;
}

/* Gives the largest key. The next tile is fetched in step with the work, so that the two overlap.
 */
NOT_INLINE sword R(dct_tile)(const real *x, size_t columns, size_t n, const real *c, real *out) {
    enum { LANES = VECTOR_BYTES / sizeof(real) };
    _Alignas(64) real down[SIDE * SIDE], across[SIDE * SIDE];
    const size_t row_bytes = n * sizeof(real);
    for (size_t y = 0; y < n; y++)
        for (size_t left = 0; left < n; left += LANES)
            *(R(vector) *)(down + left * n + y * LANES) =
                *(const R(vector) *)(x + y * columns + left);
    sword most = 0;
    for (size_t i = 0; i < n * n; i++) most = MAX(most, R(key)(down[i]));
    for (size_t left = 0; left < n; left += LANES) {
        R(vector) *strip = (R(vector) *)(down + left * n);
        R(dct_strip)(strip, n, c);
        for (size_t top = 0; top < n; top += LANES) {
            for (size_t y = left + top * LANES / n; y < left + (top + LANES) * LANES / n; y++)
                prefetch(x + y * columns, row_bytes, row_bytes);
            R(transpose)(strip + top, across + top * n + left * LANES, LANES);
        }
    }
    for (size_t top = 0; top < n; top += LANES) {
        R(vector) *strip = (R(vector) *)(across + top * n);
        R(dct_strip)(strip, n, c);
        for (size_t left = 0; left < n; left += LANES) {
            for (size_t y = top + left * LANES / n; y < top + (left + LANES) * LANES / n; y++)
                prefetch(out + y * columns, row_bytes, row_bytes);
            R(transpose)(strip + left, out + top * columns + left, columns);
        }
    }
    return most;
}

static int64_t R(dct_tiles)(const real *x, size_t size, size_t columns, size_t n,
                            const real *cosines, double limit, real *out) {
    const size_t rows = size / columns, bottom = rows - rows % n, right = columns - columns % n;
    sword most = 0;
    for (size_t top = 0; top < bottom; top += n) {
        for (size_t at = top * columns; at < top * columns + right; at += n) {
            const sword key = R(dct_tile)(x + at, columns, n, cosines, out + at);
            most = MAX(most, key);
        }
        for (size_t y = top; y < top + n; y++)
            most =
                R(copy)(x + y * columns + right, columns - right, out + y * columns + right, most);
    }
    most = R(copy)(x + bottom * columns, size - bottom * columns, out + bottom * columns, most);
    return most <= R(key)(REAL_MAX) ? most > R(key)((real)limit) : GW_NOT_FINITE;
}

#endif
