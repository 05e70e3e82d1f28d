/* The `affine` block: fitting a scale and zero point to each group, rounding, and expanding. */
#ifndef real
#include "kernel.h"

enum { SYMMETRIC = 1, STOCHASTIC = 2, GIVEN_RANGE = 4 };

#define TEMPLATE "affine.c"
#include "each_real.h"

/* affine_quantize(values, group, levels, options, key, low, high, scales, zero points, codes)
 * Zero points come out zigzagged. With GIVEN_RANGE every group covers `low` to `high`. */
KERNEL(affine_quantize) { return BY_REAL(a[0].item, quantize); }

/* affine_expand(codes, group, scales, zigzagged zero points or one for all, sum, add) */
KERNEL(affine_expand) { return BY_REAL(a[4].item, expand); }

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

INLINE int64_t R(quantize_to)(int size, bool stochastic, const gw_arg *a) {
    const real *x = a[0].data;
    const size_t n = a[0].n, group = a[1].i, groups = a[7].n;
    const int32_t steps = (int32_t)a[2].i - 1;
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
            bool given = a[3].i & GIVEN_RANGE;
            /* Memory is slower than either stage, so each asks for its part of what comes next. */
            prefetch(x + from, 3072 * sizeof(real), MIN(group, 256) / 4 * sizeof(real));
            if (!given && !R(range)(x + from, MIN(group, n - from), &low, &high))
                return GW_NOT_FINITE;
            lows[k] = given ? a[5].f : low;
            highs[k] = given ? a[6].f : high;
        }
        for (size_t k = 0; k < count; k++) {
            grids[k] = R(fit)(lows[k], highs[k], steps, a[3].i & SYMMETRIC);
            ((real *)a[7].data)[first + k] = grids[k].scale;
            ((word *)a[8].data)[first + k] =
                (word)grids[k].zero << 1 ^ (0 - (word)(grids[k].zero < 0));
        }
        for (size_t k = 0; k < count; k++) {
            size_t end = MIN((first + k + 1) * group, n);
            for (size_t from = (first + k) * group; from < end; from += 256) {
                size_t stop = MIN(from + 256, end);
                size_t asked = from == (first + k) * group ? (stop - from) / 4 : 0;
                prefetch(x + from, (3072 + asked) * sizeof(real),
                         (stop - from - asked) * sizeof(real));
                R(round)(size, stochastic, x, from, stop, grids[k], steps, a[4].i, a[9].data);
            }
        }
    }
    return 0;
}

static int64_t R(quantize)(const gw_arg *a) {
    const size_t n = a[0].n, group = a[1].i;
    REQUIRE(n && group && group <= n && a[9].n == n && a[9].item <= 2);
    REQUIRE(a[2].i >= 3 && a[2].i <= 1u << 8 * a[9].item);
    REQUIRE(a[7].item == sizeof(real) && a[7].n == (n - 1) / group + 1);
    REQUIRE(a[8].item == sizeof(real) && a[8].n == a[7].n);
    if (a[3].i & STOCHASTIC)
        return a[9].item == 1 ? R(quantize_to)(1, true, a) : R(quantize_to)(2, true, a);
    return a[9].item == 1 ? R(quantize_to)(1, false, a) : R(quantize_to)(2, false, a);
}

INLINE int64_t R(expand_from)(int size, bool add, const gw_arg *a) {
    const void *restrict codes = a[0].data;
    real *restrict sum = a[4].data;
    const size_t n = a[0].n, group = a[1].i;
    for (size_t g = 0, from = 0; from < n; g++, from += group) {
        const real scale = R(from_bits)((word)load(sizeof(real), a[2].data, g));
        const word zero = (word)unzigzag64(load((int)a[3].item, a[3].data, a[3].n > 1 ? g : 0));
        if (R(key)(scale) > R(key)(REAL_MAX)) return GW_NOT_FINITE;
        const size_t end = MIN(from + group, n);
        prefetch(sum + from, 4096, MIN(group, 256) * sizeof(real));
        for (size_t i = from; i < end; i++)
            R(put)(sum, i, (real)(sword)((word)load(size, codes, i) - zero) * scale, add);
    }
    return 0;
}

static int64_t R(expand)(const gw_arg *a) {
    const size_t n = a[0].n, group = a[1].i;
    REQUIRE(n && group && group <= UINT32_MAX && a[4].n == n && a[0].item <= 2);
    const size_t groups = (n - 1) / group + 1;
    REQUIRE(bytes_of(a[2]) == groups * sizeof(real) && (a[3].n == 1 || a[3].n == groups));
    REQUIRE(a[3].item <= 8 && !(a[3].item & (a[3].item - 1)));
    if (a[5].i) return a[0].item == 1 ? R(expand_from)(1, true, a) : R(expand_from)(2, true, a);
    return a[0].item == 1 ? R(expand_from)(1, false, a) : R(expand_from)(2, false, a);
}

#endif
