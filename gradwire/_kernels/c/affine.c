/* The `affine` block: fitting a scale and zero point to each group, rounding, and expanding. */
#ifndef real
#include "kernel.h"

typedef struct {
    size_t group;
    int32_t steps;
    bool symmetric, fixed_range;
    uint64_t key;
    double low, high;
} settings;

#define TEMPLATE "affine.c"
#include "each_real.h"

int64_t gw_affine_quantize(reals_in values, size_t group, size_t levels, bool symmetric,
                           bool stochastic, uint64_t key, bool fixed_range, double low, double high,
                           reals_out scales, items_out zero_points, items_out codes) {
    const size_t n = values.n;
    REQUIRE(n && group && group <= n && codes.n == n && codes.item <= 2);
    REQUIRE(levels >= 3 && levels <= 1u << 8 * codes.item && scales.n == (n - 1) / group + 1);
    REQUIRE(zero_points.item == values.item && zero_points.n == scales.n);
    const settings s = {group, (int32_t)levels - 1, symmetric, fixed_range, key, low, high};
    return BY_REAL(values.item, quantize, values.data, n, s, stochastic, scales.data,
                   zero_points.data, codes);
}

int64_t gw_affine_expand(items_in codes, size_t group, bytes_in scales, items_in zero_points,
                         reals_out sum, bool add) {
    REQUIRE(codes.n && group && group <= UINT32_MAX && sum.n == codes.n && codes.item <= 2);
    const size_t groups = (codes.n - 1) / group + 1;
    REQUIRE(scales.n == groups * sum.item && (zero_points.n == 1 || zero_points.n == groups));
    return BY_REAL(sum.item, expand, codes, group, scales.data, zero_points, sum.data, add);
}

#else

typedef struct {
    real scale;
    sword zero;
} R(grid);

/* The finest grid with an integer zero point that covers low to high in `steps` steps. */
INLINE R(grid) R(fit)(double low, double high, double steps, bool symmetric) {
    double scale, zero;
    if (symmetric) {
        zero = (double)((int64_t)steps / 2);
        scale = MAX(-low, high) / zero;
    } else if (low < 0 && high > 0) {
        double below = (double)(int64_t)(steps / (1 - high / low));
        below = MIN(MAX(below, 1), steps - 1);
        double above = MIN(below + 1, steps - 1);
        double first = MAX(-low / below, high / (steps - below));
        double second = MAX(-low / above, high / (steps - above));
        zero = first <= second ? below : above;
        scale = MIN(first, second);
    } else if (low == high) {
        zero = low > 0 ? -1 : low < 0;
        scale = fabs(low);
    } else {
        /* Past this many steps from zero, a step is far below the spacing of the reals. */
        const double farthest = sizeof(real) == 4 ? 0x1p29 : 0x1p60;
        double near = low >= 0 ? low : -high, far = low >= 0 ? high : -low;
        double skipped = (double)(int64_t)MIN(steps * (near / (far - near)), farthest);
        zero = low >= 0 ? -skipped : steps + skipped;
        scale = far / (steps + skipped);
    }
    real rounded = (real)MIN(scale, (double)REAL_MAX);
    /* A subnormal scale has few digits, and rounded down it would leave the range uncovered. */
    bool divided = low != high || (symmetric && low != 0);
    if (rounded < REAL_MIN && divided) rounded = R(from_bits)(R(bits)(rounded) + 1);
    if (rounded == 0 && high != 0) rounded = R(from_bits)(1);
    if (rounded == 0 && low != 0) rounded = R(from_bits)(1);
    return (R(grid)){rounded, (sword)zero};
}

INLINE void R(round)(int size, bool stochastic, const real *restrict x, size_t from, size_t end,
                     R(grid) g, int32_t steps, uint64_t key, void *restrict codes) {
    /* Measured from zero if zero is on the grid, which keeps zeros exact; else from the grid's end.
     */
    const int32_t anchor = (int32_t)MIN(MAX(g.zero, 0), steps);
    const real origin = R(clamp)((real)(anchor - g.zero) * g.scale);
    const real scale = g.scale == 0 ? 1 : g.scale;
    const real least = (real)-anchor, most = (real)(steps - anchor);
    for (size_t i = from; i < end; i++) {
        real t = (x[i] - origin) / scale;
        t = t > least ? t : least;
        t = t < most ? t : most;
        real code = R(nearest)(t);
        if (stochastic) {
            code -= code > t ? 1 : 0;
            code += R(uniform)(key, (uint32_t)i) < t - code ? 1 : 0;
        }
        store(size, codes, i, (uint32_t)((int32_t)code + anchor));
    }
}

INLINE int64_t R(quantize_to)(int size, bool stochastic, const real *x, size_t n, settings s,
                              real *scales, word *zero_points, void *codes) {
    const size_t group = s.group, groups = (n - 1) / group + 1;
    /* A batch of groups goes through each stage together, so that the long chains of one group's
     * divisions overlap those of the next. */
    const size_t batch = MAX(MIN(2048 / group, 16), 1);
    for (size_t first = 0; first < groups; first += batch) {
        const size_t count = MIN(batch, groups - first);
        double lows[16], highs[16];
        R(grid) grids[16];
        for (size_t k = 0; k < count; k++) {
            size_t from = (first + k) * group;
            real low = 0, high = 0;
            /* Memory is slower than either stage, so each asks for its part of what comes next. */
            prefetch(x + from, 3072 * sizeof(real), MIN(group, 256) / 4 * sizeof(real));
            if (!s.fixed_range && !R(range)(x + from, MIN(group, n - from), &low, &high))
                return GW_NOT_FINITE;
            lows[k] = s.fixed_range ? s.low : low;
            highs[k] = s.fixed_range ? s.high : high;
        }
        for (size_t k = 0; k < count; k++) {
            grids[k] = R(fit)(lows[k], highs[k], s.steps, s.symmetric);
            scales[first + k] = grids[k].scale;
            zero_points[first + k] = (word)grids[k].zero << 1 ^ (0 - (word)(grids[k].zero < 0));
        }
        for (size_t k = 0; k < count; k++) {
            size_t end = MIN((first + k + 1) * group, n);
            for (size_t from = (first + k) * group; from < end; from += 256) {
                size_t stop = MIN(from + 256, end);
                size_t asked = from == (first + k) * group ? (stop - from) / 4 : 0;
                prefetch(x + from, (3072 + asked) * sizeof(real),
                         (stop - from - asked) * sizeof(real));
                R(round)(size, stochastic, x, from, stop, grids[k], s.steps, s.key, codes);
            }
        }
    }
    return 0;
}

static int64_t R(quantize)(const real *x, size_t n, settings s, bool stochastic, real *scales,
                           word *zero_points, items_out codes) {
    if (codes.item == 1)
        return stochastic ? R(quantize_to)(1, true, x, n, s, scales, zero_points, codes.data)
                          : R(quantize_to)(1, false, x, n, s, scales, zero_points, codes.data);
    return stochastic ? R(quantize_to)(2, true, x, n, s, scales, zero_points, codes.data)
                      : R(quantize_to)(2, false, x, n, s, scales, zero_points, codes.data);
}

INLINE int64_t R(expand_from)(int size, bool add, const void *restrict codes, size_t n,
                              size_t group, const void *scales, items_in zeros,
                              real *restrict sum) {
    for (size_t g = 0, from = 0; from < n; g++, from += group) {
        const real scale = R(from_bits)((word)load(sizeof(real), scales, g));
        const word zero = (word)unzigzag64(load((int)zeros.item, zeros.data, zeros.n > 1 ? g : 0));
        if (R(key)(scale) > R(key)(REAL_MAX)) return GW_NOT_FINITE;
        const size_t end = MIN(from + group, n);
        prefetch(sum + from, 4096, MIN(group, 256) * sizeof(real));
        for (size_t i = from; i < end; i++)
            R(put)(sum, i, (real)(sword)((word)load(size, codes, i) - zero) * scale, add);
    }
    return 0;
}

static int64_t R(expand)(items_in codes, size_t group, const void *scales, items_in zeros,
                         real *sum, bool add) {
    if (codes.item == 1)
        return add ? R(expand_from)(1, true, codes.data, codes.n, group, scales, zeros, sum)
                   : R(expand_from)(1, false, codes.data, codes.n, group, scales, zeros, sum);
    return add ? R(expand_from)(2, true, codes.data, codes.n, group, scales, zeros, sum)
               : R(expand_from)(2, false, codes.data, codes.n, group, scales, zeros, sum);
}

#endif
