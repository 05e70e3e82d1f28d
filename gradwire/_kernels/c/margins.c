/* The scales of a matrix's rows and columns, and its energy. */
#ifndef real
#include "lanes.h"

#define TEMPLATE "margins.c"
#include "each_real.h"

/* margins(matrix, factor, row scales, column scales and as much again to work in)
 *   -> the float32 bits of the largest magnitude
 * Fits |factor * x| ~ row * column, with columns that average 1. Each line is measured against the
 * other side's scales, so that a few strong rows do not drown what the rest say of the columns. */
KERNEL(margins) { return BY_REAL(a[0].item, margins); }

/* rough_energy(float32 values, out: largest magnitude, sum of squares)
 * In float32, and so good to about six digits if the squares neither overflow nor vanish. */
KERNEL(rough_energy) {
    REQUIRE(a[0].item == 4 && a[1].item == 8 && a[1].n == 2);
    const float *x = a[0].data;
    const size_t n = a[0].n;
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
    ((double *)a[1].data)[0] = from_bits_f32((uint32_t)tops[0]);
    ((double *)a[1].data)[1] = total;
    return tops[0] <= key_f32(FLT_MAX) ? 0 : GW_NOT_FINITE;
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

static int64_t R(margins)(const gw_arg *a) {
    const size_t rows = a[2].n, columns = a[3].n / 2;
    REQUIRE(a[2].item == 4 && a[3].item == 4 && columns && rows && a[0].n / columns == rows);
    const real *x = a[0].data, factor = (real)a[1].f;
    float *row_scales = a[2].data, *sums = a[3].data, *weights = sums + columns;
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
    return top;
}

#endif
