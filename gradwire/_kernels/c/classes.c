/* From the scales of rows or columns to notches (half octaves), and from those to context classes.
 */
#include "kernel.h"
#include "tables.h"

enum { DEPTH = 60 };

/* The nearest notch: the exponent of the square, after a shift of half a notch. */
INLINE int32_t notch_of(float scale) {
    double wide = scale > 0x1p-100f ? scale : 0x1p-100f, square = wide * wide * 0.7071067811865476;
    uint64_t bits;
    memcpy(&bits, &square, sizeof bits);
    return (int32_t)(bits >> 52) - 1022;
}

/* notches(scales, notches, DEPTH + 1 counts) -> (lowest + 1024) << 8 | how many counts are in use
 * Notches count from the lowest, which is at most DEPTH below the highest. */
KERNEL(notches) {
    const float *restrict scales = a[0].data;
    uint8_t *restrict notches = a[1].data;
    const size_t n = a[0].n;
    REQUIRE(n && a[0].item == 4 && bytes_of(a[1]) == n && a[2].item == 8 && a[2].n == DEPTH + 1);
    int32_t lowest = INT32_MAX, highest = INT32_MIN;
    for (size_t i = 0; i < n; i++) {
        lowest = MIN(lowest, notch_of(scales[i]));
        highest = MAX(highest, notch_of(scales[i]));
    }
    lowest = MAX(lowest, highest - DEPTH);
    for (size_t i = 0; i < n; i++) notches[i] = (uint8_t)MAX(notch_of(scales[i]) - lowest, 0);
    uint32_t counts[4][256] = {{0}};
    for (size_t i = 0; i < n; i++) counts[i % 4][notches[i]]++;
    for (int k = 0; k <= DEPTH; k++)
        ((double *)a[2].data)[k] = counts[0][k] + counts[1][k] + counts[2][k] + counts[3][k];
    return (lowest + 1024) << 8 | (highest - lowest + 1);
}

/* weigh_classes(lines at each notch, bits that one line costs at each from the highest down,
 *                values in a line, out)
 *   -> the first notch at which a line costs anything; the lower ones count as that one.
 * `out` gets the lines' entropy in bits, then the number of values that cost bits, and the mean
 * and variance of their notches. */
KERNEL(weigh_classes) {
    const double *counts = a[0].data, *costs = a[1].data, length = a[2].f;
    const size_t size = a[0].n;
    REQUIRE(size && a[0].item == 8 && a[1].item == 8 && a[1].n == size && a[3].item == 8 &&
            a[3].n == 4);
    size_t silent = 0;
    double merged = 0, lines = 0, busy = 0, entropy = 0, sum = 0, squares = 0;
    for (; silent + 1 < size && costs[size - 1 - silent] < 0.5; silent++) merged += counts[silent];
    for (size_t k = silent; k < size; k++) {
        double count = counts[k] + (k == silent ? merged : 0);
        lines += count;
        busy += count * MIN(costs[size - 1 - k], length);
        entropy -= count * gw_log2_of((uint32_t)count);
    }
    for (size_t k = silent; k < size; k++) {
        /* Half by what a line costs now, half evenly: without classes, quiet lines cost more. */
        double count = counts[k] + (k == silent ? merged : 0), notch = (double)(k - silent);
        double weight = count * (MIN(costs[size - 1 - k], length) / (busy + 1e-9) + 1 / lines) / 2;
        sum += weight * notch;
        squares += weight * notch * notch;
    }
    double *out = a[3].data;
    out[0] = entropy / lines + gw_log2_of((uint32_t)lines);
    out[1] = busy;
    out[2] = sum;
    out[3] = squares - sum * sum;
    return (int64_t)silent;
}

/* make_classes(notches, first, log2 of the notches in a class, log2 of a class's number, classes,
 *              DEPTH + 1 counts) */
KERNEL(make_classes) {
    const uint8_t *restrict notches = a[0].data;
    uint8_t *restrict classes = a[4].data;
    const int first = (int)a[1].i, down = (int)a[2].i, up = (int)a[3].i;
    REQUIRE(bytes_of(a[0]) == bytes_of(a[4]) && a[1].i <= DEPTH && a[2].i <= 8 && a[3].i <= a[2].i);
    REQUIRE(a[5].item == 8 && a[5].n == DEPTH + 1);
    const size_t n = bytes_of(a[0]);
    uint32_t counts[4][256] = {{0}};
    for (size_t i = 0; i < n; i++) classes[i] = (uint8_t)(MAX(notches[i] - first, 0) >> down << up);
    for (size_t i = 0; i < n; i++) counts[i % 4][classes[i]]++;
    for (int k = 0; k <= DEPTH; k++)
        ((double *)a[5].data)[k] = counts[0][k] + counts[1][k] + counts[2][k] + counts[3][k];
    return 0;
}
