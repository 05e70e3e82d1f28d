/* From the scales of rows or columns to log scales, and from those to context classes. */
#include "kernel.h"
#include "tables.h"

/* The nearest half octave: the exponent of the square, after a shift of a quarter octave. */
INLINE int32_t log_scale_of(float scale) {
    double wide = scale > 0x1p-100f ? scale : 0x1p-100f, square = wide * wide * 0.7071067811865476;
    uint64_t bits;
    memcpy(&bits, &square, sizeof bits);
    return (int32_t)(bits >> 52) - 1022;
}

/* Four sets of counts, so that a run of equal bytes does not wait on one counter. */
static void histogram(const uint8_t *bytes, size_t n, double *counts) {
    uint32_t sets[4][256] = {{0}};
    for (size_t i = 0; i < n; i++) sets[i % 4][bytes[i]]++;
    for (int k = 0; k < GW_LOG_SCALES; k++)
        counts[k] = sets[0][k] + sets[1][k] + sets[2][k] + sets[3][k];
}

int64_t gw_log_scales(f32_in scales, bytes_out log_scales, f64_out counts,
                      gw_log_scale_range *result) {
    const float *restrict x = scales.data;
    uint8_t *restrict out = log_scales.data;
    const size_t n = scales.n;
    REQUIRE(n && log_scales.n == n && counts.n == GW_LOG_SCALES);
    int32_t lowest = INT32_MAX, highest = INT32_MIN;
    for (size_t i = 0; i < n; i++) {
        lowest = MIN(lowest, log_scale_of(x[i]));
        highest = MAX(highest, log_scale_of(x[i]));
    }
    lowest = MAX(lowest, highest + 1 - GW_LOG_SCALES);
    for (size_t i = 0; i < n; i++) out[i] = (uint8_t)MAX(log_scale_of(x[i]) - lowest, 0);
    histogram(out, n, counts.data);
    *result = (gw_log_scale_range){lowest, (size_t)(highest - lowest + 1)};
    return 0;
}

int64_t gw_weigh_classes(f64_in counts, f64_in costs, double line_length,
                         gw_class_statistics *result) {
    const size_t size = counts.n;
    REQUIRE(size && costs.n == size);
    size_t first = 0;
    double merged = 0, lines = 0, costly = 0, entropy = 0, sum = 0, squares = 0;
    for (; first + 1 < size && costs.data[size - 1 - first] < 0.5; first++)
        merged += counts.data[first];
    for (size_t k = first; k < size; k++) {
        const double count = counts.data[k] + (k == first ? merged : 0);
        lines += count;
        costly += count * MIN(costs.data[size - 1 - k], line_length);
        entropy -= count * gw_log2_of((uint32_t)count);
    }
    for (size_t k = first; k < size; k++) {
        const double count = counts.data[k] + (k == first ? merged : 0);
        const double cost = MIN(costs.data[size - 1 - k], line_length);
        /* Half by what a line costs now, half evenly: without classes, small lines cost more. */
        const double weight = count * (cost / (costly + 1e-9) + 1 / lines) / 2;
        const double log_scale = (double)(k - first);
        sum += weight * log_scale;
        squares += weight * log_scale * log_scale;
    }
    *result = (gw_class_statistics){first, entropy / lines + gw_log2_of((uint32_t)lines), costly,
                                    sum, squares - sum * sum};
    return 0;
}

int64_t gw_make_classes(bytes_in log_scales, size_t first, size_t shift_down, size_t shift_up,
                        bytes_out classes, f64_out counts) {
    const uint8_t *restrict x = log_scales.data;
    uint8_t *restrict out = classes.data;
    const size_t n = log_scales.n;
    REQUIRE(classes.n == n && counts.n == GW_LOG_SCALES);
    REQUIRE(first < GW_LOG_SCALES && shift_down <= 8 && shift_up <= shift_down);
    const int least = (int)first, down = (int)shift_down, up = (int)shift_up;
    for (size_t i = 0; i < n; i++) out[i] = (uint8_t)(MAX(x[i] - least, 0) >> down << up);
    histogram(out, n, counts.data);
    return 0;
}
