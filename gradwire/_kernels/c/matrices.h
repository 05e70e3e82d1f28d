/* What the kernels of `budget` share: walking a batch of matrices, logarithms, and the constants.
 *
 * A batch is a table of `shapes`, each a count of rows and of columns. Every other array holds its
 * matrices' items one after the other, so a kernel takes each matrix's share off the front.
 */
#ifndef GW_MATRICES_H
#define GW_MATRICES_H

#include "lanes.h"

/* Takes `count` items off the front of an array, and gives their address. */
#define TAKE(array, count)                                                                         \
    ({                                                                                             \
        const size_t taken = (count);                                                              \
        REQUIRE(taken <= (array).n);                                                               \
        (array).n -= taken;                                                                        \
        ((array).data += taken) - taken;                                                           \
    })
#define ARRAY(type, address, count) ((type){(address), (count), sizeof *(type){0}.data})

typedef struct {
    size_t rows, columns, size;
} shape;

#define TAKE_SHAPE(shapes)                                                                         \
    ({                                                                                             \
        const uint64_t *sides = TAKE(shapes, 2), height = sides[0], width = sides[1];              \
        REQUIRE(height &&width &&height < 1ull << 40 && width <= 1 << 22);                         \
        (shape){height, width, height * width};                                                    \
    })

/* The fields of `Constants` in methods/budget/constants.py, which says what each is. */
typedef struct {
    float slope;
    float plain_step, plain_price, plain_cap;
    float trellis_step, trellis_price, busy_trellis_price, trellis_cap, trellis_from_bits;
    float factor_rounding, factor_step, factor_noise;
    float context_gain, class_bits;
    float cell_error, low_rate_bits, low_rate_error, high_rate_bits, high_rate_error;
} constants;

#define READ_CONSTANTS(array)                                                                      \
    ({                                                                                             \
        constants read;                                                                            \
        REQUIRE(bytes_of(array) == sizeof read);                                                   \
        memcpy(&read, (array).data, sizeof read);                                                  \
        read;                                                                                      \
    })

INLINE int32_t bits_of(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float float_of(int32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* To six decimal places, and unlike the C library's the same on every machine. -127 for zero. */
INLINE float log2_of(float x) {
    const int32_t exponent = (bits_of(x) - bits_of(0.70710678f)) >> 23;
    const float near_one = float_of(bits_of(x) - exponent * (1 << 23));
    const float t = (near_one - 1) / (near_one + 1), t2 = t * t;
    return (float)exponent + t * (2.88539008f + t2 * (0.96147f + t2 * 0.598979f));
}

/* Within [low, high], and `low` for NaN. */
INLINE float within(float x, float low, float high) { return x > low ? MIN(x, high) : low; }

/* The least power of two above a magnitude. */
INLINE float unit_above(float magnitude) {
    return float_of((bits_of(within(magnitude, 0x1p-100f, 0x1p100f)) & 0x7F800000) + (1 << 23));
}

/* Bits for `count` symbols of one kind, less the logarithm of the number of all symbols for each.
 */
INLINE float count_bits(float count) { return -count * log2_of(count); }

INLINE float dot(const float *restrict x, const float *restrict y, size_t n) {
    _Alignas(64) float lanes[LANES] = {0};
    size_t from = 0;
    for (; from + LANES <= n; from += LANES)
        EACH_LANE lanes[lane] += x[from + lane] * y[from + lane];
    for (size_t lane = 0; from + lane < n; lane++) lanes[lane] += x[from + lane] * y[from + lane];
    return lane_total(lanes);
}

INLINE double energy_of(const float *x, size_t n) {
    double energy = 0;
    for (size_t at = 0; at < n; at += 1024) energy += dot(x + at, x + at, MIN(n - at, 1024));
    return energy;
}

INLINE float largest_of(const float *x, size_t n) {
    int32_t top = 0;
    for (size_t i = 0; i < n; i++) top = MAX(top, bits_of(x[i]) & INT32_MAX);
    return float_of(top);
}

INLINE float total_of(const float *x, size_t n) {
    _Alignas(64) float lanes[LANES] = {0};
    size_t from = 0;
    for (; from + LANES <= n; from += LANES) EACH_LANE lanes[lane] += x[from + lane];
    for (size_t lane = 0; from + lane < n; lane++) lanes[lane] += x[from + lane];
    return lane_total(lanes);
}

/* A scale's logarithm in half octaves, rounded. */
INLINE int32_t log_scale_of(float scale) {
    /* Each constant carries into the exponent from one of an octave's two borders on. */
    const int32_t bits = bits_of(within(scale, 0x1p-100f, 0x1p100f));
    return ((bits + 0x67C810) >> 23) + ((bits + 0x28BB03) >> 23) - 254;
}

/* Rows this short leave vectors idle, so such a matrix is turned on its side first. */
INLINE bool is_narrow(shape s) { return s.columns < GW_NARROW && s.rows > s.columns; }

INLINE void transpose(const float *restrict x, shape s, float *restrict out) {
    for (size_t top = 0; top < s.rows; top += 256) {
        for (size_t column = 0; column < s.columns; column++) {
            UNROLL for (size_t y = top; y < MIN(top + 256, s.rows); y++) out[column * s.rows + y] =
                x[y * s.columns + column];
        }
    }
}

#endif
