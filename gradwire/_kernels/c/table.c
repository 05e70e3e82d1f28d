/* The `table` block, and the roundings whose results are not evenly spaced. */
#ifndef real
#include "kernel.h"

enum { RUN = 1024 };

#define TEMPLATE "table.c"
#include "each_real.h"

int64_t gw_table_expand(items_in codes, size_t group, size_t table_size, reals_in tables,
                        reals_out sum, bool add) {
    const size_t n = codes.n;
    REQUIRE(n && group && group <= UINT32_MAX && table_size && table_size <= 65536);
    REQUIRE(codes.item <= 2 && sum.n == n && tables.n == ((n - 1) / group + 1) * table_size);
    return BY_REAL(sum.item, expand, codes, group, (int32_t)table_size - 1, tables, sum.data, add);
}

int64_t gw_bucket(reals_in values, reals_in edges, items_out codes) {
    REQUIRE(codes.n == values.n && codes.item <= 2 && edges.n < 1u << 8 * codes.item);
    return BY_REAL(values.item, bucket, values.data, edges.data, (int32_t)edges.n, codes);
}

int64_t gw_bucket_sums(reals_in values, double factor, items_in codes, f64_out pairs) {
    REQUIRE(codes.n == values.n && codes.item <= 2);
    return BY_REAL(values.item, bucket_sums, values.data, factor, codes, pairs.data, pairs.n / 2);
}

int64_t gw_bucket_means(f64_in pairs, double unit, reals_out table) {
    REQUIRE(pairs.n == 2 * table.n);
    return BY_REAL(table.item, bucket_means, pairs.data, unit, table.data, table.n);
}

void gw_even_edges(double mean, double deviation, double spacing, double unit, f64_out edges) {
    const double lowest = 0.5 - (double)((edges.n + 1) / 2);
    for (size_t i = 0; i < edges.n; i++)
        edges.data[i] = (mean + (lowest + (double)i) * deviation * spacing) * unit;
}

int64_t gw_round_up(f64_in edges, reals_out out) {
    REQUIRE(out.n == edges.n);
    return BY_REAL(out.item, round_up, edges.data, edges.n, out.data);
}

int64_t gw_two_levels(reals_in values, size_t group, bool stochastic, uint64_t key,
                      bool fixed_range, reals_out tables, bytes_out codes) {
    const size_t n = values.n;
    REQUIRE(n && group && group <= n && codes.n == n && tables.n == 2 * ((n - 1) / group + 1));
    return BY_REAL(values.item, two_levels, values.data, n, group, stochastic, key, fixed_range,
                   tables.data, codes.data);
}

int64_t gw_natural_round(reals_in values, uint64_t key, reals_out out) {
    REQUIRE(out.n == values.n);
    return BY_REAL(values.item, natural_round, values.data, values.n, key, out.data);
}

int64_t gw_natural_dither(reals_in values, double norm, size_t levels, uint64_t key,
                          bytes_out codes) {
    REQUIRE(levels >= 1 && levels <= 127 && codes.n == values.n);
    return BY_REAL(values.item, natural_dither, values.data, values.n, norm, (int32_t)levels, key,
                   codes.data);
}

#else

INLINE int64_t R(expand_from)(int size, bool add, const void *restrict codes, size_t n,
                              size_t group, int32_t last, const real *restrict table,
                              real *restrict sum) {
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

/* `last` is the highest code. */
static int64_t R(expand)(items_in codes, size_t group, int32_t last, reals_in tables, real *sum,
                         bool add) {
    real low, high;
    if (!R(range)(tables.data, tables.n, &low, &high)) return GW_NOT_FINITE;
    if (codes.item == 1)
        return add ? R(expand_from)(1, true, codes.data, codes.n, group, last, tables.data, sum)
                   : R(expand_from)(1, false, codes.data, codes.n, group, last, tables.data, sum);
    return add ? R(expand_from)(2, true, codes.data, codes.n, group, last, tables.data, sum)
               : R(expand_from)(2, false, codes.data, codes.n, group, last, tables.data, sum);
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

static int64_t R(bucket)(const real *values, const real *edges, int32_t count, items_out all) {
    const size_t n = all.n;
    if (all.item == 1 && count >= 1 && count <= 3) {
        if (count == 1) R(bucket_few)(1, values, n, edges, all.data);
        if (count == 2) R(bucket_few)(2, values, n, edges, all.data);
        if (count == 3) R(bucket_few)(3, values, n, edges, all.data);
        return 0;
    }
    for (size_t from = 0; from < n; from += RUN) {
        const real *x = values + from;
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
        uint8_t *restrict out = (uint8_t *)all.data + from * all.item;
        if (all.item == 1) {
            for (size_t i = 0; i < run; i++) store(1, out, i, (uint32_t)codes[i]);
        } else {
            for (size_t i = 0; i < run; i++) store(2, out, i, (uint32_t)codes[i]);
        }
    }
    return 0;
}

static int64_t R(bucket_sums)(const real *x, double factor, items_in codes, double *pairs,
                              size_t size) {
    for (size_t i = 0; i < codes.n; i++) {
        size_t code = load((int)codes.item, codes.data, i);
        REQUIRE(code < size);
        pairs[2 * code] += (double)x[i] * factor;
        pairs[2 * code + 1] += 1;
    }
    return 0;
}

INLINE real R(saturated)(double x) {
    return (real)MAX(MIN(x, (double)REAL_MAX), -(double)REAL_MAX);
}

static int64_t R(bucket_means)(const double *pairs, double unit, real *table, size_t n) {
    for (size_t i = 0; i < n; i++)
        table[i] = R(saturated)(pairs[2 * i] / MAX(pairs[2 * i + 1], 1) * unit);
    return 0;
}

static int64_t R(round_up)(const double *edges, size_t n, real *out) {
    for (size_t i = 0; i < n; i++) {
        const real nearest = R(saturated)(edges[i]);
        const word next = nearest < 0 ? R(bits)(nearest) - 1 : (word)R(key)(nearest) + 1;
        out[i] = nearest < edges[i] ? R(from_bits)(next) : nearest;
    }
    return 0;
}

static int64_t R(two_levels)(const real *restrict x, size_t n, size_t group, bool stochastic,
                             uint64_t key, bool fixed_range, real *tables,
                             uint8_t *restrict codes) {
    for (size_t from = 0; from < n; from += group, tables += 2) {
        const size_t end = MIN(from + group, n);
        if (!fixed_range && !R(range)(x + from, end - from, tables, tables + 1))
            return GW_NOT_FINITE;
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

static int64_t R(natural_round)(const real *restrict x, size_t n, uint64_t key,
                                real *restrict out) {
    sword most = 0;
    for (size_t i = 0; i < n; i++) {
        word rounded = (word)R(power_of_two)(R(key)(x[i]), noise(key, (uint32_t)i));
        most = MAX(most, R(key)(x[i]));
        out[i] = R(clamp)(R(from_bits)(rounded | (R(bits)(x[i]) & ~MAGNITUDE_MASK)));
    }
    return most <= R(key)(REAL_MAX) ? most > R(power_of_two)(R(key)(REAL_MAX), 0) : GW_NOT_FINITE;
}

static int64_t R(natural_dither)(const real *restrict x, size_t n, real norm, int32_t levels,
                                 uint64_t key, uint8_t *restrict codes) {
    const int32_t one = (int32_t)(R(key)(1) >> FRACTION_BITS);
    const real least = R(from_bits)((word)(one + 1 - levels) << FRACTION_BITS);
    for (size_t i = 0; i < n; i++) {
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
