/* The scales of a matrix's rows and columns, and its energy. */
#ifndef real
#include "lanes.h"

#define TEMPLATE "margins.c"
#include "each_real.h"

/* A weight for each column. */
size_t gw_margins_scratch(size_t columns) { return columns; }

int64_t gw_margins(reals_in matrix, double factor, f32_out row_scales, f32_out column_scales,
                   f32_out scratch, double *result) {
    const size_t rows = row_scales.n, columns = column_scales.n;
    REQUIRE(columns && rows && matrix.n / columns == rows);
    REQUIRE(scratch.n >= gw_margins_scratch(columns));
    *result = BY_REAL(matrix.item, margins, matrix.data, rows, columns, factor, row_scales.data,
                      column_scales.data, scratch.data);
    return 0;
}

int64_t gw_rough_energy(f32_in values, gw_energy_estimate *result) {
    const float *x = values.data;
    const size_t n = values.n;
    double total = 0;
    _Alignas(64) int32_t tops[LANES] = {0};
    size_t from = 0;
    while (from + LANES <= n) {
        _Alignas(64) float lanes[LANES] = {0};
        for (const size_t end = MIN(n, from + 1024); from + LANES <= end; from += LANES) {
            prefetch(x + from, 8192, 1);
            EACH_LANE {
                lanes[lane] += x[from + lane] * x[from + lane];
                tops[lane] = MAX(tops[lane], key_f32(x[from + lane]));
            }
        }
        total += lane_total(lanes);
    }
    for (; from < n; from++) total += x[from] * x[from], tops[0] = MAX(tops[0], key_f32(x[from]));
    for (int lane = 1; lane < LANES; lane++) tops[0] = MAX(tops[0], tops[lane]);
    *result = (gw_energy_estimate){from_bits_f32((uint32_t)tops[0]), total};
    return 0;
}

#else

/* The mean of a row's magnitudes, each times its column's weight. Adds the row to `sums`. */
INLINE float R(scan_row)(const real *restrict x, size_t columns, real factor,
                         const float *restrict weights, float *restrict sums, int32_t *top) {
    _Alignas(64) float lanes[LANES] = {0};
    size_t from = 0;
    for (; from + LANES <= columns; from += LANES) {
        prefetch(x + from, 4096, LANES * sizeof(real));
        EACH_LANE lanes[lane] +=
            (float)(R(magnitude)(x[from + lane]) * factor) * weights[from + lane];
    }
    for (size_t lane = 0; from + lane < columns; lane++)
        lanes[lane] += (float)(R(magnitude)(x[from + lane]) * factor) * weights[from + lane];
    const float mean = lane_total(lanes) / (float)columns, inverse = mean > 0x1p-80f ? 1 / mean : 0;
    int32_t most = *top;
    for (size_t i = 0; i < columns; i++) {
        float magnitude = (float)(R(magnitude)(x[i]) * factor);
        sums[i] += magnitude * inverse;
        most = MAX(most, key_f32(magnitude));
    }
    *top = most;
    return mean;
}

/* Each row or column is measured against the other side's scales, so that a few strong rows do not
 * drown what the rest say of the columns. `sums` ends as the column scales. */
NOT_INLINE float R(margins)(const real *x, size_t rows, size_t columns, real factor, float *row_scales,
                        float *sums, float *weights) {
    int32_t top = 0;
    for (size_t i = 0; i < columns; i++) weights[i] = 1;
    /* A first look at some rows gives the weights with which to measure them all. */
    for (int pass = rows < 8; pass < 2; pass++) {
        const size_t stride = pass ? 1 : MAX(rows / 32, 1) | 1;
        memset(sums, 0, columns * sizeof *sums);
        for (size_t y = 0; y < rows; y += stride)
            row_scales[y] = R(scan_row)(x + y * columns, columns, factor, weights, sums, &top);
        double total = 0, weighted = 0;
        for (size_t i = 0; i < columns; i++) total += sums[i], weighted += sums[i] * weights[i];
        const float norm = total > 0 ? (float)((double)columns / total) : 0;
        for (size_t i = 0; i < columns; i++) {
            sums[i] *= norm;
            weights[i] = 1 / (sums[i] + 0.125f);
        }
        const float back = weighted > 0 ? (float)(total / weighted) : 0;
        for (size_t y = 0; pass && y < rows; y++) row_scales[y] *= back;
    }
    return from_bits_f32((uint32_t)top);
}

#endif
