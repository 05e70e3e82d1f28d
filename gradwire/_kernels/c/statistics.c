/* Ranges, norms and products. Sums are kept in float64, in a fixed number of lanes, so that they
 * neither overflow for float32 values nor depend on the width of the machine's vectors.
 */
#ifndef real
#include "kernel.h"

enum { LANES = 16, RUN = 256 };

/* Runs BODY for each `i` below `n`, with `lane` as i mod LANES. FETCH runs once for each round,
 * which starts at `from`. */
#define EACH_LANE(n, FETCH, BODY)                                                                  \
    do {                                                                                           \
        size_t from = 0;                                                                           \
        for (; from + LANES <= (n); from += LANES) {                                               \
            FETCH;                                                                                 \
            _Pragma("GCC unroll 1") for (size_t lane = 0; lane < LANES; lane++) {                  \
                size_t i = from + lane;                                                            \
                BODY                                                                               \
            }                                                                                      \
        }                                                                                          \
        for (size_t lane = 0, i = from; i < (n); lane++, i++) {                                    \
            BODY                                                                                   \
        }                                                                                          \
    } while (0)

static double total(const double *lanes) {
    double sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

#define TEMPLATE "statistics.c"
#include "each_real.h"

int64_t gw_value_range(reals_in values, gw_range *result) {
    REQUIRE(values.n);
    return BY_REAL(values.item, value_range, values.data, values.n, result);
}

int64_t gw_amplify(reals_in values, double gain, reals_out out) {
    REQUIRE(out.n == values.n);
    return BY_REAL(values.item, amplify, values.data, values.n, gain, out.data);
}

int64_t gw_moments(reals_in values, double factor, double centre, gw_moment_sums *result) {
    REQUIRE(values.n <= UINT32_MAX);
    return BY_REAL(values.item, moments, values.data, values.n, factor, centre, result);
}

int64_t gw_products(reals_in x, reals_in y, double factor, gw_product_sums *result) {
    REQUIRE(y.n == x.n);
    return BY_REAL(x.item, products, x.data, y.data, x.n, factor, result);
}

double gw_energy(reals_in values) { return BY_REAL(values.item, energy, values.data, values.n); }

int64_t gw_blend(reals_in x, double factor, reals_in y, reals_out out, double *result) {
    REQUIRE(y.n == x.n && out.n == x.n);
    *result = BY_REAL(x.item, blend, x.data, factor, y.data, x.n, out.data);
    return 0;
}

#else

static int64_t R(value_range)(const real *x, size_t n, gw_range *result) {
    real low = REAL_MAX, high = -REAL_MAX;
    bool finite = true;
    for (size_t at = 0; at < n; at += 2 * RUN) {
        real least, most;
        prefetch(x + at, 8192, 2 * RUN * sizeof(real));
        finite &= R(range)(x + at, MIN(n - at, 2 * RUN), &least, &most);
        low = MIN(low, least);
        high = MAX(high, most);
    }
    *result = (gw_range){low, high, finite};
    return 0;
}

static int64_t R(amplify)(const real *restrict x, size_t n, real gain, real *restrict out) {
    sword most = 0;
    for (size_t at = 0; at < n; at += RUN) {
        prefetch(x + at, 8192, RUN * sizeof(real));
        prefetch(out + at, 8192, RUN * sizeof(real));
        for (size_t i = at, end = MIN(at + RUN, n); i < end; i++) {
            most = MAX(most, R(key)(x[i]));
            out[i] = R(clamp)(x[i] * gain);
        }
    }
    return most <= R(key)(REAL_MAX) ? 0 : GW_NOT_FINITE;
}

static int64_t R(moments)(const real *x, size_t n, double factor, double centre,
                          gw_moment_sums *result) {
    double sums[LANES] = {0}, magnitudes[LANES] = {0}, squares[LANES] = {0};
    uint32_t zeros[LANES] = {0};
    EACH_LANE(n, prefetch(x + from, 8192, LANES * sizeof(real)), {
        double y = (double)x[i] * factor - centre;
        sums[lane] += y;
        magnitudes[lane] += fabs(y);
        squares[lane] += y * y;
        zeros[lane] += x[i] == 0;
    });
    *result = (gw_moment_sums){total(sums), total(magnitudes), total(squares), 0};
    for (int lane = 0; lane < LANES; lane++) result->zeros += zeros[lane];
    return 0;
}

static int64_t R(products)(const real *x, const real *y, size_t n, double factor,
                           gw_product_sums *result) {
    double crossed[LANES] = {0}, squares[LANES] = {0}, errors[LANES] = {0};
    EACH_LANE(n, (void)0, {
        double u = (double)x[i] * factor;
        double v = (double)y[i] * factor;
        crossed[lane] += u * v;
        squares[lane] += v * v;
        errors[lane] += (u - v) * (u - v);
    });
    *result = (gw_product_sums){total(crossed), total(squares), total(errors)};
    return 0;
}

static double R(energy)(const real *x, size_t n) {
    double squares[LANES] = {0};
    EACH_LANE(n, prefetch(x + from, 8192, LANES * sizeof(real)),
              { squares[lane] += (double)x[i] * (double)x[i]; });
    return total(squares);
}

INLINE bool R(all_zero)(const real *x, size_t n) {
    word any = R(bits)(x[0]);
    if (any) return false;
    for (size_t i = 0; i < n; i++) any |= R(bits)(x[i]);
    return !any;
}

static double R(blend)(const real *x, real factor, const real *y, size_t n, real *out) {
    double squares[LANES] = {0};
    for (size_t at = 0; at < n; at += 256) {
        const size_t run = MIN(n - at, 256);
        prefetch(x + at, 4096, 256 * sizeof(real));
        prefetch(y + at, 4096, 256 * sizeof(real));
        prefetch(out + at, 4096, 256 * sizeof(real));
        /* An embedding's dead rows are only read, so their pages stay clean, or never exist. */
        if (R(all_zero)(y + at, run) && R(all_zero)(x + at, run)) {
            if (!R(all_zero)(out + at, run)) memset(out + at, 0, run * sizeof(real));
            continue;
        }
        NO_OVERLAP for (size_t i = at; i < at + run; i++) out[i] = factor * x[i] + y[i];
        EACH_LANE(run, (void)0, { squares[lane] += (double)out[at + i] * (double)out[at + i]; });
    }
    return total(squares);
}

#endif
