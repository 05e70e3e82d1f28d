/* The scales of a matrix's rows and columns. */
#include "matrices.h"

/* A line of fewer values says more about those values than about its scale. */
enum { SHORTEST = 4 };

/* The mean of a row's magnitudes, each times its column's weight. Adds the row to `sums`. */
INLINE float scan_row(const float *restrict x, size_t columns, const float *restrict weights,
                      float *restrict sums, gw_magnitudes *found) {
    _Alignas(64) float lanes[LANES] = {0}, squares[LANES] = {0};
#define ADD_ONE(i) (lanes[lane] += fabsf(x[i]) * weights[i], squares[lane] += x[i] * x[i])
    size_t from = 0;
    for (; from + LANES <= columns; from += LANES) {
        prefetch(x + from, 4096, 1);
        EACH_LANE ADD_ONE(from + lane);
    }
    for (size_t lane = 0; from + lane < columns; lane++) ADD_ONE(from + lane);
    const float mean = lane_total(lanes) / (float)columns,
                inverse = mean > 0x1p-100f ? 1 / mean : 0;
    int32_t most = 0;
    for (size_t i = 0; i < columns; i++) {
        sums[i] += fabsf(x[i]) * inverse;
        most = MAX(most, bits_of(x[i]) & INT32_MAX);
    }
    found->largest = MAX(found->largest, float_of(most));
    found->energy += lane_total(squares);
    return mean;
}

/* Each row or column is measured against the other side's scales, so that a few strong rows do not
 * drown what the rest say of the columns. `sums` ends as the column scales. */
NOT_INLINE gw_magnitudes fit(const float *x, size_t rows, size_t columns, float *row_scales,
                             float *sums, float *weights) {
    gw_magnitudes found;
    for (size_t i = 0; i < columns; i++) weights[i] = 1;
    /* A first look at some rows gives the weights with which to measure them all. */
    for (int pass = rows < 32; pass < 2; pass++) {
        const size_t stride = pass ? 1 : MAX(rows / 32, 2) | 1;
        found = (gw_magnitudes){0, 0};
        memset(sums, 0, columns * sizeof *sums);
        for (size_t y = 0; y < rows; y += stride)
            row_scales[y] = scan_row(x + y * columns, columns, weights, sums, &found);
        const float total = total_of(sums, columns), weighted = dot(sums, weights, columns);
        const float norm = total > 0 ? (float)columns / total : 0;
        for (size_t i = 0; i < columns; i++) sums[i] *= norm;
        for (size_t i = 0; !pass && i < columns; i++) weights[i] = 1 / (sums[i] + 0.125f);
        const float back = weighted > 0 ? total / weighted : 0;
        for (size_t y = 0; pass && y < rows; y++) row_scales[y] *= back;
    }
    return found;
}

size_t gw_fit_scales_scratch(size_t rows, size_t columns) {
    return is_narrow((shape){rows, columns, 0}) ? rows * (columns + 1) : columns;
}

int64_t gw_fit_scales(f32_in matrix, size_t columns, f32_out scales, f32_out scratch,
                      gw_magnitudes *result) {
    REQUIRE(columns && matrix.n && matrix.n % columns == 0);
    const shape s = {matrix.n / columns, columns, matrix.n};
    REQUIRE(scales.n == s.rows + columns && scratch.n >= gw_fit_scales_scratch(s.rows, columns));
    float *rows = scales.data, *others = rows + s.rows;
    if (is_narrow(s)) {
        transpose(matrix.data, s, scratch.data);
        *result = fit(scratch.data, columns, s.rows, others, rows, scratch.data + s.size);
        const float mean = total_of(others, columns) / (float)columns;
        for (size_t i = 0; i < columns; i++) others[i] = mean > 0 ? others[i] / mean : 0;
        for (size_t y = 0; y < s.rows; y++) rows[y] *= mean;
    } else {
        *result = fit(matrix.data, s.rows, columns, rows, others, scratch.data);
    }
    for (size_t i = 0; s.rows < SHORTEST && i < columns; i++) others[i] = 1;
    if (columns < SHORTEST) {
        const float mean = total_of(rows, s.rows) / (float)s.rows;
        for (size_t y = 0; y < s.rows; y++) rows[y] = mean;
    }
    return 0;
}

int64_t gw_fit_all_scales(f32_in values, u64_in shapes, f32_out scales, f64_out magnitudes,
                          f32_out scratch) {
    while (shapes.n) {
        const shape s = TAKE_SHAPE(shapes);
        const f32_in matrix = ARRAY(f32_in, TAKE(values, s.size), s.size);
        const f32_out own = ARRAY(f32_out, TAKE(scales, s.rows + s.columns), s.rows + s.columns);
        gw_magnitudes found = {0, 0};
        REQUIRE(!gw_fit_scales(matrix, s.columns, own, scratch, &found));
        double *out = TAKE(magnitudes, 2);
        out[0] = found.largest, out[1] = found.energy;
    }
    return 0;
}
