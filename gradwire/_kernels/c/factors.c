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

int64_t gw_diagonalize(f32_out gram, f32_out rotation) {
    const size_t n = side_of(gram.n);
    REQUIRE(n * n == gram.n && rotation.n == gram.n);
    float *g = gram.data, *r = rotation.data;
    for (size_t i = 0; i < n * n; i++) r[i] = 0;
    for (size_t i = 0; i < n; i++) r[i * n + i] = 1;
    for (int sweep = 0, rotated = 1; rotated && sweep < 12; sweep++) {
        rotated = 0;
        for (size_t p = 0; p < n; p++) {
            for (size_t q = p + 1; q < n; q++) {
                const double off = g[p * n + q], first = g[p * n + p], second = g[q * n + q];
                if (!(off * off > 4e-4 * fabs(first * second))) continue;
                const double half = (second - first) / 2, root = sqrt(half * half + off * off);
                const double tangent = off / (half < 0 ? half - root : half + root);
                const double cosine = 1 / sqrt(1 + tangent * tangent);
                rotate(g + p * n, g + q * n, n, (float)cosine, (float)(tangent * cosine));
                rotate(r + p * n, r + q * n, n, (float)cosine, (float)(tangent * cosine));
                g[p * n + p] = (float)(first - tangent * off);
                g[q * n + q] = (float)(second + tangent * off);
                g[p * n + q] = g[q * n + p] = 0;
                for (size_t k = 0; k < n; k++)
                    g[k * n + p] = g[p * n + k], g[k * n + q] = g[q * n + k];
                rotated = 1;
            }
        }
    }
    return 0;
}

size_t gw_orthonormalizer_scratch(size_t rows) { return 2 * rows * rows; }

int64_t gw_orthonormalizer(f32_in gram, f32_out out, f64_out scratch) {
    const size_t n = side_of(gram.n);
    REQUIRE(n * n == gram.n && out.n == gram.n && scratch.n >= gw_orthonormalizer_scratch(n));
    /* Elimination on [G | I]. Of row k, only n + 1 places from the diagonal on are still live. */
    double *rows = scratch.data;
    for (size_t y = 0; y < n; y++)
        for (size_t x = 0; x < n; x++)
            rows[2 * n * y + x] = gram.data[n * y + x], rows[2 * n * y + n + x] = x == y;
    for (size_t k = 0; k < n; k++) {
        const double *restrict row = rows + 2 * n * k, pivot = row[k];
        const bool usable = pivot > 1e-5 * gram.data[n * k + k] && pivot > 1e-36;
        const double scale = usable ? 1 / sqrt(pivot) : 0;
        for (size_t x = 0; x < n; x++) out.data[n * k + x] = (float)(row[n + x] * scale);
        for (size_t y = k + 1; usable && y < n; y++) {
            double *restrict other = rows + 2 * n * y, factor = row[y] * scale * scale;
            for (size_t x = k + 1; x <= n + k; x++) other[x] -= factor * row[x];
        }
    }
    return 0;
}

int64_t gw_factor_quantize(f32_in matrix, f64_in multipliers, double offset, u16_out codes,
                           f64_out sums) {
    const size_t rows = multipliers.n, columns = rows ? matrix.n / rows : 0;
    REQUIRE(codes.n == rows * columns && sums.n == 2 * rows);
    for (size_t y = 0; y < rows; y++) {
        const float *restrict x = matrix.data + y * columns;
        uint16_t *restrict out = codes.data + y * columns;
        const float multiplier = (float)multipliers.data[y];
        _Alignas(64) float crossed[LANES] = {0}, squares[LANES] = {0};
#define ROUND_ONE(i)                                                                               \
    {                                                                                              \
        float t = fabsf(x[i]) * multiplier;                                                        \
        t = t < 32000 ? t : 32000;                                                                 \
        int32_t code = (int32_t)(t + (float)offset);                                               \
        crossed[lane] += (float)code * t;                                                          \
        squares[lane] += (float)code * (float)code;                                                \
        out[i] = (uint16_t)MAX(2 * code - (x[i] < 0), 0);                                          \
    }
        size_t from = 0;
        for (; from + LANES <= columns; from += LANES) EACH_LANE ROUND_ONE(from + lane);
        for (size_t lane = 0; from + lane < columns; lane++) ROUND_ONE(from + lane);
        sums.data[y] = lane_total(crossed);
        sums.data[rows + y] = lane_total(squares);
    }
    return 0;
}
