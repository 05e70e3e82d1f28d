/* The encoder's small dense algebra: making directions orthonormal, and rounding them. */
#include "lanes.h"

INLINE size_t side_of(size_t area) { return (size_t)sqrt((double)area); }

INLINE void rotate(float *restrict x, float *restrict y, size_t n, float cosine, float sine) {
    for (size_t i = 0; i < n; i++) {
        const float u = x[i], v = y[i];
        x[i] = cosine * u - sine * v;
        y[i] = sine * u + cosine * v;
    }
}

/* diagonalize(Gram matrix, turn): Jacobi's method. The rows of `turn` are orthonormal, and G
 * becomes turn G turn^T. What is left off the diagonal costs little, so a correlation of 2% is left
 * alone. */
KERNEL(diagonalize) {
    const size_t n = side_of(a[0].n);
    REQUIRE(n * n == a[0].n && a[0].item == 4 && a[1].item == 4 && a[1].n == a[0].n);
    float *g = a[0].data, *turn = a[1].data;
    for (size_t i = 0; i < n * n; i++) turn[i] = 0;
    for (size_t i = 0; i < n; i++) turn[i * n + i] = 1;
    for (int sweep = 0, turned = 1; turned && sweep < 12; sweep++) {
        turned = 0;
        for (size_t p = 0; p < n; p++) {
            for (size_t q = p + 1; q < n; q++) {
                const double off = g[p * n + q], first = g[p * n + p], second = g[q * n + q];
                if (!(off * off > 4e-4 * fabs(first * second))) continue;
                const double half = (second - first) / 2, root = sqrt(half * half + off * off);
                const double tangent = off / (half < 0 ? half - root : half + root);
                const double cosine = 1 / sqrt(1 + tangent * tangent);
                rotate(g + p * n, g + q * n, n, (float)cosine, (float)(tangent * cosine));
                rotate(turn + p * n, turn + q * n, n, (float)cosine, (float)(tangent * cosine));
                g[p * n + p] = (float)(first - tangent * off);
                g[q * n + q] = (float)(second + tangent * off);
                g[p * n + q] = g[q * n + p] = 0;
                for (size_t k = 0; k < n; k++)
                    g[k * n + p] = g[p * n + k], g[k * n + q] = g[q * n + k];
                turned = 1;
            }
        }
    }
    return 0;
}

/* orthonormalizer(Gram matrix, out, scratch): with G = L L^T, out = L^-1.
 * A row that adds nothing to those before it gets zeros. `scratch` is float64, twice G's size. */
KERNEL(orthonormalizer) {
    const size_t n = side_of(a[0].n);
    REQUIRE(n * n == a[0].n && a[0].item == 4 && a[1].item == 4 && a[1].n == a[0].n);
    REQUIRE(a[2].item == 8 && a[2].n == 2 * a[0].n);
    const float *gram = a[0].data;
    float *out = a[1].data;
    /* Elimination on [G | I]. Of row k, only n + 1 places from the diagonal on are still live. */
    double *rows = a[2].data;
    for (size_t y = 0; y < n; y++)
        for (size_t x = 0; x < n; x++)
            rows[2 * n * y + x] = gram[n * y + x], rows[2 * n * y + n + x] = x == y;
    for (size_t k = 0; k < n; k++) {
        const double *restrict row = rows + 2 * n * k, pivot = row[k];
        const bool usable = pivot > 1e-5 * gram[n * k + k] && pivot > 1e-36;
        const double scale = usable ? 1 / sqrt(pivot) : 0;
        for (size_t x = 0; x < n; x++) out[n * k + x] = (float)(row[n + x] * scale);
        for (size_t y = k + 1; usable && y < n; y++) {
            double *restrict other = rows + 2 * n * y, factor = row[y] * scale * scale;
            for (size_t x = k + 1; x <= n + k; x++) other[x] -= factor * row[x];
        }
    }
    return 0;
}

/* factor_quantize(float32 matrix, a multiplier for each row, rounding offset, 16-bit codes, sums)
 * `sums` gets, for each row, the sums of code * scaled value and of code^2. */
KERNEL(factor_quantize) {
    const size_t rows = a[1].n, columns = rows ? a[0].n / rows : 0;
    REQUIRE(a[0].item == 4 && a[1].item == 8 && a[3].item == 2 && a[3].n == rows * columns);
    REQUIRE(a[4].item == 8 && a[4].n == 2 * rows);
    const float offset = (float)a[2].f;
    for (size_t y = 0; y < rows; y++) {
        const float *restrict x = (const float *)a[0].data + y * columns;
        uint16_t *restrict codes = (uint16_t *)a[3].data + y * columns;
        const float multiplier = (float)((const double *)a[1].data)[y];
        _Alignas(64) float crossed[LANES] = {0}, squares[LANES] = {0};
#define ROUND_ONE(i)                                                                               \
    {                                                                                              \
        float t = fabsf(x[i]) * multiplier;                                                        \
        t = t < 32000 ? t : 32000;                                                                 \
        int32_t code = (int32_t)(t + offset);                                                      \
        crossed[lane] += (float)code * t;                                                          \
        squares[lane] += (float)code * (float)code;                                                \
        codes[i] = (uint16_t)MAX(2 * code - (x[i] < 0), 0);                                        \
    }
        size_t from = 0;
        for (; from + LANES <= columns; from += LANES) EACH_LANE ROUND_ONE(from + lane);
        for (size_t lane = 0; from + lane < columns; lane++) ROUND_ONE(from + lane);
        ((double *)a[4].data)[y] = lane_total(crossed);
        ((double *)a[4].data)[rows + y] = lane_total(squares);
    }
    return 0;
}
