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

/* value_range(values, out: least, greatest) */
KERNEL(value_range) { return BY_REAL(a[0].item, value_range); }

/* amplify(values, gain, out): the products, saturating. It refuses values that are not finite. */
KERNEL(amplify) { return BY_REAL(a[0].item, amplify); }

/* moments(values, factor, centre, out): with y = value * factor - centre, the sums of y, |y| and
 * y^2 -> how many values are zero */
KERNEL(moments) { return BY_REAL(a[0].item, moments); }

/* products(x, y, factor, out): with both times the factor, the sums of x y, y^2 and (x - y)^2 */
KERNEL(products) { return BY_REAL(a[0].item, products); }

/* energy(values, out: their sum of squares) */
KERNEL(energy) { return BY_REAL(a[0].item, energy); }

/* blend(x, factor, y, out, energy): out = factor * x + y, which may be x or y, and its sum of
 * squares */
KERNEL(blend) { return BY_REAL(a[0].item, blend); }

#else

static int64_t R(value_range)(const gw_arg *a) {
    REQUIRE(a[0].n && a[1].item == 8 && a[1].n == 2);
    const real *x = a[0].data;
    real low = REAL_MAX, high = -REAL_MAX;
    bool finite = true;
    for (size_t at = 0, n = a[0].n; at < n; at += 2 * RUN) {
        real least, most;
        prefetch(x + at, 8192, 2 * RUN * sizeof(real));
        finite &= R(range)(x + at, MIN(n - at, 2 * RUN), &least, &most);
        low = MIN(low, least);
        high = MAX(high, most);
    }
    ((double *)a[1].data)[0] = low;
    ((double *)a[1].data)[1] = high;
    return finite ? 0 : GW_NOT_FINITE;
}

static int64_t R(amplify)(const gw_arg *a) {
    const size_t n = a[0].n;
    REQUIRE(a[2].item == sizeof(real) && a[2].n == n);
    const real *restrict x = a[0].data, gain = (real)a[1].f;
    real *restrict out = a[2].data;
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

static int64_t R(moments)(const gw_arg *a) {
    REQUIRE(a[3].item == 8 && a[3].n == 3 && a[0].n <= UINT32_MAX);
    const real *x = a[0].data;
    const double factor = a[1].f, centre = a[2].f;
    const size_t n = a[0].n;
    double sums[LANES] = {0}, magnitudes[LANES] = {0}, squares[LANES] = {0}, *out = a[3].data;
    uint32_t zeros[LANES] = {0};
    EACH_LANE(n, prefetch(x + from, 8192, LANES * sizeof(real)), {
        double y = (double)x[i] * factor - centre;
        sums[lane] += y;
        magnitudes[lane] += fabs(y);
        squares[lane] += y * y;
        zeros[lane] += x[i] == 0;
    });
    out[0] = total(sums);
    out[1] = total(magnitudes);
    out[2] = total(squares);
    int64_t count = 0;
    for (int lane = 0; lane < LANES; lane++) count += zeros[lane];
    return count;
}

static int64_t R(products)(const gw_arg *a) {
    REQUIRE(a[1].item == sizeof(real) && a[1].n == a[0].n && a[3].item == 8 && a[3].n == 3);
    const real *x = a[0].data, *y = a[1].data;
    const double factor = a[2].f;
    const size_t n = a[0].n;
    double crossed[LANES] = {0}, squares[LANES] = {0}, errors[LANES] = {0}, *out = a[3].data;
    EACH_LANE(n, (void)0, {
        double u = (double)x[i] * factor;
        double v = (double)y[i] * factor;
        crossed[lane] += u * v;
        squares[lane] += v * v;
        errors[lane] += (u - v) * (u - v);
    });
    out[0] = total(crossed);
    out[1] = total(squares);
    out[2] = total(errors);
    return 0;
}

static int64_t R(energy)(const gw_arg *a) {
    REQUIRE(a[1].item == 8 && a[1].n == 1);
    const real *x = a[0].data;
    double squares[LANES] = {0};
    EACH_LANE(a[0].n, prefetch(x + from, 8192, LANES * sizeof(real)),
              { squares[lane] += (double)x[i] * (double)x[i]; });
    *(double *)a[1].data = total(squares);
    return 0;
}

static int64_t R(blend)(const gw_arg *a) {
    const size_t n = a[0].n;
    REQUIRE(a[2].item == sizeof(real) && a[3].item == sizeof(real) && a[2].n == n && a[3].n == n);
    REQUIRE(a[4].item == 8 && a[4].n == 1);
    const real *x = a[0].data, *y = a[2].data, factor = (real)a[1].f;
    real *out = a[3].data;
    double squares[LANES] = {0};
    for (size_t at = 0; at < n; at += 256) {
        const size_t run = MIN(n - at, 256);
        prefetch(x + at, 4096, 256 * sizeof(real));
        prefetch(y + at, 4096, 256 * sizeof(real));
        prefetch(out + at, 4096, 256 * sizeof(real));
        NO_OVERLAP for (size_t i = at; i < at + run; i++) out[i] = factor * x[i] + y[i];
        EACH_LANE(run, (void)0, { squares[lane] += (double)out[at + i] * (double)out[at + i]; });
    }
    *(double *)a[4].data = total(squares);
    return 0;
}

#endif
