/* Putting values into tensors: scattering, the `add` layer's sum, and weighted accumulation. */
#ifndef real
#include "kernel.h"

/* How many entries ahead a scatter asks for its target. */
enum { AHEAD = 24 };

#define TEMPLATE "sums.c"
#include "each_real.h"

INLINE int64_t scatter(int size, const void *values, const uint64_t *positions, size_t n, void *out,
                       size_t d) {
    for (size_t i = 0; i < n; i++) {
        uint64_t at = positions[i];
        REQUIRE(at < d);
        if (i + AHEAD < n) prefetch(out, positions[i + AHEAD] * size, 1);
        store(size, out, at, load(size, values, i));
    }
    return 0;
}

/* scatter(values, positions, out) */
KERNEL(scatter) {
    REQUIRE(a[0].item == a[2].item && a[1].item == 8 && a[1].n == a[0].n);
    return BY_SIZE(a[0].item, scatter, a[0].data, a[1].data, a[0].n, a[2].data, a[2].n);
}

/* add_values(float32 or float64 values, sum, add) */
KERNEL(add_values) { return BY_REAL(a[1].item, add_values); }

/* clamp(sum) */
KERNEL(clamp) { return BY_REAL(a[0].item, clamp_all); }

/* take_off(values, positions, x, x again or nothing, squares): the entries of x less the values,
 * saturating. `squares` gets those entries' sums of squares, before and after. */
KERNEL(take_off) { return BY_REAL(a[2].item, take_off); }

/* accumulate(values, positions or nothing, factor, weight, pairs)
 * A pair is a sum and the weight of those who sent a value for it, which share a cache line. */
KERNEL(accumulate) { return BY_REAL(a[4].item, accumulate); }

#else

INLINE int64_t R(add_from)(int size, const void *values, size_t n, real *restrict sum, bool add) {
    sword most = 0;
    for (size_t i = 0; i < n; i++) {
        real x = size == 4 ? (real)from_bits_f32((uint32_t)load(4, values, i))
                           : R(from_bits)((word)load(8, values, i));
        most = MAX(most, R(key)(x));
        R(put)(sum, i, x, add);
    }
    return most <= R(key)(REAL_MAX) ? 0 : GW_NOT_FINITE;
}

static int64_t R(add_values)(const gw_arg *a) {
    REQUIRE(a[0].n == a[1].n && (a[0].item == 4 || a[0].item == sizeof(real)));
    if (a[0].item != sizeof(real)) return R(add_from)(4, a[0].data, a[0].n, a[1].data, a[2].i);
    return a[2].i ? R(add_from)(sizeof(real), a[0].data, a[0].n, a[1].data, true)
                  : R(add_from)(sizeof(real), a[0].data, a[0].n, a[1].data, false);
}

static int64_t R(clamp_all)(const gw_arg *a) {
    real *sum = a[0].data;
    for (size_t i = 0, n = a[0].n; i < n; i++) sum[i] = sum[i] == sum[i] ? R(clamp)(sum[i]) : 0;
    return 0;
}

static int64_t R(take_off)(const gw_arg *a) {
    const size_t n = a[0].n, d = a[2].n;
    REQUIRE(a[0].item == sizeof(real) && a[1].item == 8 && a[1].n == n);
    REQUIRE(a[3].item == sizeof(real) && (!a[3].n || a[3].n == d) && a[4].item == 8 && a[4].n == 2);
    const real *values = a[0].data, *x = a[2].data;
    const uint64_t *positions = a[1].data;
    real *out = a[3].n ? a[3].data : NULL;
    double before = 0, after = 0;
    for (size_t i = 0; i < n; i++) {
        const uint64_t at = positions[i];
        REQUIRE(at < d);
        if (i + AHEAD < n) prefetch(x, positions[i + AHEAD] * sizeof(real), 1);
        const real left = R(clamp)(x[at] - values[i]);
        before += (double)x[at] * (double)x[at];
        after += (double)left * (double)left;
        if (out) out[at] = left;
    }
    ((double *)a[4].data)[0] = before;
    ((double *)a[4].data)[1] = after;
    return 0;
}

static int64_t R(accumulate)(const gw_arg *a) {
    const real *restrict values = a[0].data;
    const uint64_t *positions = a[1].data;
    const real factor = (real)a[2].f, weight = (real)a[3].f;
    real *restrict pairs = a[4].data;
    const size_t n = a[0].n, d = a[4].n / 2;
    REQUIRE(a[0].item == sizeof(real) && (a[1].n ? a[1].item == 8 && a[1].n == n : n <= d));
    if (!a[1].n) {
        for (size_t i = 0; i < n; i++) {
            pairs[2 * i] += factor * values[i];
            pairs[2 * i + 1] += values[i] != 0 ? weight : 0;
        }
        return 0;
    }
    for (size_t i = 0; i < n; i++) {
        uint64_t at = positions[i];
        REQUIRE(at < d);
        if (i + AHEAD < n) prefetch(pairs, positions[i + AHEAD] * 2 * sizeof(real), 1);
        pairs[2 * at] += factor * values[i];
        pairs[2 * at + 1] += values[i] != 0 ? weight : 0;
    }
    return 0;
}

#endif
