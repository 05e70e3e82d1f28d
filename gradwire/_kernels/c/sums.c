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

int64_t gw_scatter(items_in values, u64_in positions, items_out out) {
    REQUIRE(values.item == out.item && positions.n == values.n);
    return BY_SIZE(values.item, scatter, values.data, positions.data, values.n, out.data, out.n);
}

int64_t gw_add_values(items_in values, reals_out sum, bool add) {
    REQUIRE(values.n == sum.n && (!values.n || values.item == 4 || values.item == sum.item));
    return BY_REAL(sum.item, add_values, values, sum.data, add);
}

void gw_clamp(reals_out values) { BY_REAL(values.item, clamp_all, values.data, values.n); }

int64_t gw_subtract_at(reals_in values, u64_in positions, reals_in x, reals_out out,
                       gw_changed_energy *result) {
    REQUIRE(positions.n == values.n && (!out.n || out.n == x.n));
    return BY_REAL(x.item, subtract_at, values.data, positions.data, values.n, x.data, x.n,
                   out.n ? out.data : NULL, result);
}

int64_t gw_accumulate(reals_in values, u64_in positions, double factor, double weight,
                      reals_out pairs) {
    const size_t n = values.n, d = pairs.n / 2;
    REQUIRE(positions.n ? positions.n == n : n <= d);
    return BY_REAL(pairs.item, accumulate, values.data, positions.n ? positions.data : NULL, n,
                   factor, weight, pairs.data, d);
}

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

static int64_t R(add_values)(items_in values, real *sum, bool add) {
    if (values.item != sizeof(real)) return R(add_from)(4, values.data, values.n, sum, add);
    return add ? R(add_from)(sizeof(real), values.data, values.n, sum, true)
               : R(add_from)(sizeof(real), values.data, values.n, sum, false);
}

static void R(clamp_all)(real *x, size_t n) {
    for (size_t i = 0; i < n; i++) x[i] = x[i] == x[i] ? R(clamp)(x[i]) : 0;
}

static int64_t R(subtract_at)(const real *values, const uint64_t *positions, size_t n,
                              const real *x, size_t d, real *out, gw_changed_energy *result) {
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
    *result = (gw_changed_energy){before, after};
    return 0;
}

static int64_t R(accumulate)(const real *restrict values, const uint64_t *positions, size_t n,
                             real factor, real weight, real *restrict pairs, size_t d) {
    if (!positions) {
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
