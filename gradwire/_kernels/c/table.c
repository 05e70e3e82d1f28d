/* The `table` block, and the roundings whose results are not evenly spaced. */
#ifndef real
#include "kernel.h"

enum { RUN = 1024 };

#define TEMPLATE "table.c"
#include "each_real.h"

/* table_expand(codes, group, size, tables, sum, add) */
KERNEL(table_expand) { return BY_REAL(a[4].item, expand); }

/* bucket(values, ascending edges, codes): a code counts the edges at or below its value */
KERNEL(bucket) { return BY_REAL(a[0].item, bucket); }

/* bucket_sums(values, factor, codes, pairs): adds value * factor, and one, to its code's pair */
KERNEL(bucket_sums) { return BY_REAL(a[0].item, bucket_sums); }

/* bucket_means(pairs, unit, table): each sum over its count, times the unit, saturating */
KERNEL(bucket_means) { return BY_REAL(a[2].item, bucket_means); }

/* even_edges(mean, deviation, deviations in a bin, unit, float64 edges): one bin has the mean at
 * its centre */
KERNEL(even_edges) {
    REQUIRE(a[4].item == 8);
    double *edges = a[4].data;
    const double lowest = 0.5 - (double)((a[4].n + 1) / 2);
    for (size_t i = 0; i < a[4].n; i++)
        edges[i] = (a[0].f + (lowest + (double)i) * a[1].f * a[2].f) * a[3].f;
    return 0;
}

/* round_up(float64 edges, out): the least values at or above them, so that comparing is exact */
KERNEL(round_up) { return BY_REAL(a[1].item, round_up); }

/* two_levels(values, group, stochastic + 2 * tables are given, key, tables, codes)
 * Rounds to the least or the greatest value of each group. */
KERNEL(two_levels) { return BY_REAL(a[0].item, two_levels); }

/* natural_round(values, key, out): to a neighbouring power of two, without bias
 *   -> whether any may have saturated instead */
KERNEL(natural_round) { return BY_REAL(a[0].item, natural_round); }

/* natural_dither(values, norm, levels, key, codes): code `levels` is zero, and each step away from
 * it is the next of 2^(1 - levels), ..., 1/2, 1 */
KERNEL(natural_dither) { return BY_REAL(a[0].item, natural_dither); }

#else

INLINE int64_t R(expand_from)(int size, bool add, const gw_arg *a) {
    const void *restrict codes = a[0].data;
    real *restrict sum = a[4].data;
    const size_t n = a[0].n, group = a[1].i;
    const int32_t last = (int32_t)a[2].i - 1;
    const real *restrict table = a[3].data;
    int32_t most = 0;
    for (size_t from = 0; from < n; from += group, table += last + 1) {
        const size_t end = MIN(from + group, n);
        const real t0 = table[0], t1 = table[MIN(1, last)];
        const real t2 = table[MIN(2, last)], t3 = table[MIN(3, last)];
        /* Choosing among four registers is several times faster than a gather. */
        for (size_t i = from; last < 4 && i < end; i++) {
            int32_t code = (int32_t)load(size, codes, i);
            real even = code & 2 ? t2 : t0, odd = code & 2 ? t3 : t1;
            most = MAX(most, code);
            R(put)(sum, i, code & 1 ? odd : even, add);
        }
        for (size_t i = from; last >= 4 && i < end; i++) {
            int32_t code = (int32_t)load(size, codes, i);
            most = MAX(most, code);
            R(put)(sum, i, table[MIN(code, last)], add);
        }
    }
    return most <= last ? 0 : GW_TABLE_CODE;
}

static int64_t R(expand)(const gw_arg *a) {
    const size_t n = a[0].n, group = a[1].i, size = a[2].i;
    REQUIRE(n && group && group <= UINT32_MAX && size && size <= 65536 && a[0].item <= 2);
    REQUIRE(a[4].n == n && a[3].item == sizeof(real) && a[3].n == ((n - 1) / group + 1) * size);
    real low, high;
    if (!R(range)(a[3].data, a[3].n, &low, &high)) return GW_NOT_FINITE;
    if (a[5].i) return a[0].item == 1 ? R(expand_from)(1, true, a) : R(expand_from)(2, true, a);
    return a[0].item == 1 ? R(expand_from)(1, false, a) : R(expand_from)(2, false, a);
}

/* With so few edges they stay in registers, and the codes need no second pass. */
INLINE void R(bucket_few)(int count, const real *restrict x, size_t n, const real *restrict edges,
                          uint8_t *restrict codes) {
    for (size_t from = 0; from < n; from += 256) {
        prefetch(x + from, 8192, 256 * sizeof(real));
        for (size_t i = from, end = MIN(from + 256, n); i < end; i++) {
            sword code = 0;
            UNROLL for (int k = 0; k < count; k++) code += x[i] >= edges[k];
            codes[i] = (uint8_t)code;
        }
    }
}

static int64_t R(bucket)(const gw_arg *a) {
    const real *edges = a[1].data;
    const size_t n = a[0].n;
    REQUIRE(a[1].item == sizeof(real) && a[2].n == n && a[2].item <= 2);
    REQUIRE(a[1].n < 1u << 8 * a[2].item);
    const int32_t count = (int32_t)a[1].n;
    if (a[2].item == 1 && count >= 1 && count <= 3) {
        if (count == 1) R(bucket_few)(1, a[0].data, n, edges, a[2].data);
        if (count == 2) R(bucket_few)(2, a[0].data, n, edges, a[2].data);
        if (count == 3) R(bucket_few)(3, a[0].data, n, edges, a[2].data);
        return 0;
    }
    for (size_t from = 0; from < n; from += RUN) {
        const real *x = (const real *)a[0].data + from;
        const size_t run = MIN(n - from, RUN);
        int32_t codes[RUN];
        memset(codes, 0, run * sizeof *codes);
        prefetch(x, RUN * sizeof(real), RUN * sizeof(real));
        for (int32_t k = 0; count < 32 && k < count; k++)
            for (size_t i = 0; i < run; i++) codes[i] += x[i] >= edges[k];
        /* A binary search that takes one step for all the values at once. */
        for (int32_t step = count < 32 ? 0 : 1 << (bitlen((uint32_t)count) - 1); step; step /= 2) {
            for (size_t i = 0; i < run; i++) {
                int32_t next = MIN(codes[i] + step, count);
                codes[i] = x[i] >= edges[next - 1] ? next : codes[i];
            }
        }
        uint8_t *restrict out = (uint8_t *)a[2].data + from * a[2].item;
        if (a[2].item == 1) {
            for (size_t i = 0; i < run; i++) store(1, out, i, (uint32_t)codes[i]);
        } else {
            for (size_t i = 0; i < run; i++) store(2, out, i, (uint32_t)codes[i]);
        }
    }
    return 0;
}

static int64_t R(bucket_sums)(const gw_arg *a) {
    const real *x = a[0].data;
    double *pairs = a[3].data;
    const size_t n = a[0].n, size = a[3].n / 2;
    REQUIRE(a[2].n == n && a[2].item <= 2 && a[3].item == 8);
    for (size_t i = 0; i < n; i++) {
        size_t code = load((int)a[2].item, a[2].data, i);
        REQUIRE(code < size);
        pairs[2 * code] += (double)x[i] * a[1].f;
        pairs[2 * code + 1] += 1;
    }
    return 0;
}

INLINE real R(saturated)(double x) {
    return (real)MAX(MIN(x, (double)REAL_MAX), -(double)REAL_MAX);
}

static int64_t R(bucket_means)(const gw_arg *a) {
    REQUIRE(a[0].item == 8 && a[0].n == 2 * a[2].n);
    const double *pairs = a[0].data;
    real *table = a[2].data;
    for (size_t i = 0; i < a[2].n; i++)
        table[i] = R(saturated)(pairs[2 * i] / MAX(pairs[2 * i + 1], 1) * a[1].f);
    return 0;
}

static int64_t R(round_up)(const gw_arg *a) {
    REQUIRE(a[0].item == 8 && a[0].n == a[1].n);
    const double *edges = a[0].data;
    real *out = a[1].data;
    for (size_t i = 0; i < a[0].n; i++) {
        const real nearest = R(saturated)(edges[i]);
        const word next = nearest < 0 ? R(bits)(nearest) - 1 : (word)R(key)(nearest) + 1;
        out[i] = nearest < edges[i] ? R(from_bits)(next) : nearest;
    }
    return 0;
}

static int64_t R(two_levels)(const gw_arg *a) {
    const real *restrict x = a[0].data;
    const size_t n = a[0].n, group = a[1].i;
    const uint64_t key = a[3].i;
    const bool stochastic = a[2].i & 1, given = a[2].i & 2;
    real *tables = a[4].data;
    uint8_t *restrict codes = a[5].data;
    REQUIRE(n && group && group <= n && bytes_of(a[5]) == n);
    REQUIRE(a[4].item == sizeof(real) && a[4].n == 2 * ((n - 1) / group + 1));
    for (size_t from = 0; from < n; from += group, tables += 2) {
        const size_t end = MIN(from + group, n);
        if (!given && !R(range)(x + from, end - from, tables, tables + 1)) return GW_NOT_FINITE;
        /* Halved if need be, so that the difference cannot overflow. */
        const real part = tables[1] - tables[0] <= REAL_MAX ? 1 : (real)0.5;
        const real low = tables[0] * part, width = tables[1] * part - low;
        for (size_t i = from; i < end; i++) {
            real t = (x[i] * part - low) / width;
            codes[i] = t > (stochastic ? R(uniform)(key, (uint32_t)i) : (real)0.5);
        }
    }
    return 0;
}

/* Random bits added to the fraction carry into the exponent with just the right probability. */
INLINE sword R(power_of_two)(sword magnitude, uint32_t random) {
    const word fraction = ((word)1 << FRACTION_BITS) - 1;
    word added = (word)random << (8 * sizeof(word) - 32) >> (8 * sizeof(word) - FRACTION_BITS);
    return (sword)(((word)magnitude + added) & ~fraction);
}

static int64_t R(natural_round)(const gw_arg *a) {
    const real *restrict x = a[0].data;
    real *restrict out = a[2].data;
    const uint64_t key = a[1].i;
    REQUIRE(a[2].item == sizeof(real) && a[2].n == a[0].n);
    sword most = 0;
    for (size_t i = 0, n = a[0].n; i < n; i++) {
        word rounded = (word)R(power_of_two)(R(key)(x[i]), noise(key, (uint32_t)i));
        most = MAX(most, R(key)(x[i]));
        out[i] = R(clamp)(R(from_bits)(rounded | (R(bits)(x[i]) & ~MAGNITUDE_MASK)));
    }
    return most <= R(key)(REAL_MAX) ? most > R(power_of_two)(R(key)(REAL_MAX), 0) : GW_NOT_FINITE;
}

static int64_t R(natural_dither)(const gw_arg *a) {
    const real *restrict x = a[0].data;
    const real norm = (real)a[1].f;
    const int32_t levels = (int32_t)a[2].i;
    const uint64_t key = a[3].i;
    uint8_t *restrict codes = a[4].data;
    REQUIRE(a[2].i >= 1 && a[2].i <= 127 && bytes_of(a[4]) == a[0].n);
    const int32_t one = (int32_t)(R(key)(1) >> FRACTION_BITS);
    const real least = R(from_bits)((word)(one + 1 - levels) << FRACTION_BITS);
    for (size_t i = 0, n = a[0].n; i < n; i++) {
        real t = R(magnitude)(x[i]) / norm;
        t = t < 1 ? t : 1;
        /* Below the least level the choice is between it and zero; lifted by that level, it
         * becomes a choice between neighbouring powers of two like any other. */
        bool lifted = t < least;
        sword rounded = R(power_of_two)(R(key)(t + (lifted ? least : 0)), noise(key, (uint32_t)i));
        int32_t level = (int32_t)(rounded >> FRACTION_BITS) - one + levels - lifted;
        codes[i] = (uint8_t)(levels + (x[i] < 0 ? -level : level));
    }
    return 0;
}

#endif
