/* The encoder's side of the `grid` block: rounding that weighs error against bits, alone or along
 * the trellis, and the row and column scales that say what a code will cost.
 *
 * Everything is measured in steps and in float32, and sums run in TRELLISES fixed lanes.
 */
#ifndef real
#include <math.h>

#include "trellis.h"

/* A trellis is closed at its best state after this many values, so its decisions stay in L1. */
enum { LANES = TRELLISES, WINDOW = 256 * LANES, CENTROIDS = 3 };

#define EACH_LANE _Pragma("GCC unroll 1") for (size_t lane = 0; lane < LANES; lane++)

/* Level c costs linear * z c + square * (z c)^2 squared steps, up to `most`, where z is the step
 * over the local scale: between a Laplace and a normal density, with a floor for outliers. */
typedef struct {
    float linear, square, most;
} price;

typedef struct {
    _Alignas(64) float magnitude[WINDOW], z[WINDOW];
    /* A level is negative where it lies across zero from its value. */
    _Alignas(64) int32_t negative[WINDOW], code[WINDOW], level[WINDOW];
    int32_t states[LANES];
    price prices;
} window;

INLINE float price_of(price p, float z, float level) {
    float spread = z * level, cost = (p.linear + p.square * spread) * spread;
    return cost < p.most ? cost : p.most;
}

INLINE float cost_of(price p, float z, float magnitude, float level) {
    return (magnitude - level) * (magnitude - level) + price_of(p, z, level);
}

/* `x` if `keep`, else zero. Given a conditional sum, compilers branch instead of vectorizing. */
INLINE float masked(float x, bool keep) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits &= 0u - keep;
    memcpy(&x, &bits, sizeof bits);
    return x;
}

static void round_alone(window *restrict w, size_t n) {
    const price p = w->prices;
    for (size_t i = 0; i < n; i++) {
        const float t = w->magnitude[i], z = w->z[i];
        const int32_t below = (int32_t)t;
        const bool up = cost_of(p, z, t, (float)below + 1) < cost_of(p, z, t, (float)below);
        w->level[i] = below + up;
        w->code[i] = MAX(2 * (below + up) - w->negative[i], 0);
    }
}

/* Viterbi's search. On a value's side of zero, a state has either the even levels (side 0) or zero
 * and the odd ones (side 1). Each side offers the two levels around the value, whose parities
 * differ; near zero a cheaper stand-in may take the upper one's place. States s and s + 4 lead to
 * the same two states. */
static void round_on_trellis(window *restrict w, size_t n) {
    enum { STAND_IN = 8 };
    const price p = w->prices;
    _Alignas(64) float costs[STATES][LANES];
    int32_t *restrict decisions = w->level;
    for (int s = 0; s < STATES; s++) EACH_LANE costs[s][lane] = w->states[lane] == s ? 0 : 1e30f;
    for (size_t from = 0; from < n; from += LANES) {
        EACH_LANE {
            const float t = w->magnitude[from + lane], z = w->z[from + lane];
            const int32_t whole = (int32_t)t, negative = w->negative[from + lane];
            const float zero = t * t, across = (t + 1) * (t + 1) + price_of(p, z, 1);
            float offers[2][2], branches[2][2], next[STATES];
            int32_t chosen = 0;
            UNROLL for (int side = 0; side < 2; side++) {
                const int32_t lower = (whole + side) >> 1;
                const float low = cost_of(p, z, t, (float)MAX(2 * lower - side, 0));
                float high = cost_of(p, z, t, (float)(2 * lower + 2 - side));
                float other = lower == 1 ? zero : 1e30f;
                if (!side) other = lower == 0 ? across : other;
                chosen |= other < high ? 1 << (STAND_IN + side) : 0;
                high = other < high ? other : high;
                offers[side][0] = lower & 1 ? high : low;
                offers[side][1] = lower & 1 ? low : high;
            }
            UNROLL for (int k = 0; k < 4; k++) branches[k / 2][k % 2] =
                negative ? offers[1 - k / 2][k % 2] : offers[k / 2][k % 2];
            UNROLL for (int k = 0; k < STATES; k++) {
                const int s = k / 2, parity = k % 2, to = (int)next_state((uint32_t)s, (uint32_t)parity);
                const float near = costs[s][lane] + branches[s & 1][parity];
                const float far = costs[s + 4][lane] + branches[s & 1][1 - parity];
                next[to] = far < near ? far : near;
                chosen |= far < near ? 1 << to : 0;
            }
            UNROLL for (int s = 0; s < STATES; s++) costs[s][lane] = next[s];
            decisions[from + lane] = chosen;
        }
    }
    _Alignas(64) int32_t states[LANES] = {0};
    for (int s = 1; s < STATES; s++) {
        EACH_LANE {
            states[lane] = costs[s][lane] < costs[0][lane] ? s : states[lane];
            costs[0][lane] = costs[s][lane] < costs[0][lane] ? costs[s][lane] : costs[0][lane];
        }
    }
    memcpy(w->states, states, sizeof states);
    for (size_t from = n; from;) {
        from -= LANES;
        EACH_LANE {
            /* The constants give, for each state, the lower of the two that lead to it, and the
             * parity with which that one does. */
            const int32_t to = states[lane], chosen = decisions[from + lane], far = chosen >> to & 1;
            const int32_t s = 0x13132020 >> 4 * to & 3, parity = (0x3C >> to & 1) ^ far;
            const int32_t side = (s & 1) ^ w->negative[from + lane];
            const int32_t lower = ((int32_t)w->magnitude[from + lane] + side) >> 1;
            const int32_t upper = (lower ^ parity) & 1, stand_in = -(chosen >> (STAND_IN + side) & upper);
            const int32_t level = (MAX(2 * (lower + upper) - side, 0) & ~stand_in) | (-parity & stand_in);
            w->level[from + lane] = level;
            w->code[from + lane] = level < 0 ? -level : level;
            states[lane] = s + 4 * far;
        }
    }
}

/* Adds to `sums` the squared error, then each centroid's count, then each one's sum of errors. */
static void measure(const window *restrict w, size_t n, double *sums) {
    _Alignas(64) float lanes[1 + 2 * CENTROIDS][LANES] = {{0}};
    for (size_t from = 0; from < n; from += LANES) {
        EACH_LANE {
            const int32_t level = w->level[from + lane], magnitude = level < 0 ? -level : level;
            const float t = w->magnitude[from + lane];
            const float error = t - masked(2 * t, level < 0) - (float)magnitude;
            lanes[0][lane] += error * error;
            UNROLL for (int k = 1; k <= CENTROIDS; k++) {
                lanes[k][lane] += masked(1, magnitude == k);
                lanes[CENTROIDS + k][lane] += masked(error, magnitude == k);
            }
        }
    }
    for (int k = 0; k <= 2 * CENTROIDS; k++)
        for (int lane = 0; lane < LANES; lane++) sums[k] += lanes[k][lane];
}

INLINE int64_t put_codes(int size, const window *restrict w, size_t n, void *restrict codes) {
    for (size_t i = 0; i < n; i++) store(size, codes, i, (uint32_t)w->code[i]);
    return 0;
}

INLINE float lane_total(const float *lanes) {
    float halves[4];
    for (int k = 0; k < 4; k++) halves[k] = (lanes[k] + lanes[k + 8]) + (lanes[k + 4] + lanes[k + 12]);
    return (halves[0] + halves[2]) + (halves[1] + halves[3]);
}

#define TEMPLATE "grid_quantize.c"
#include "each_real.h"

/* grid_quantize(matrix, step, trellis, z of each row, z of each column, three prices, codes, sums) */
KERNEL(grid_quantize) { return BY_REAL(a[0].item, quantize); }

/* margins(matrix, factor, row scales, column scales and as much again to work in)
 *   -> the float32 bits of the largest magnitude
 * Fits |factor * x| ~ row * column, with columns that average 1. Each line is measured against the
 * other side's scales, so that a few strong rows do not drown what the rest say of the columns. */
KERNEL(margins) { return BY_REAL(a[0].item, margins); }

/* factor_quantize(float32 matrix, a multiplier for each row, rounding offset, 16-bit codes, sums)
 * `sums` gets, for each row, the sums of code * scaled value and of code^2. */
KERNEL(factor_quantize) {
    const size_t rows = a[1].n, columns = rows ? a[0].n / rows : 0;
    REQUIRE(a[0].item == 4 && a[1].item == 8 && a[3].item == 2 && a[3].n == rows * columns);
    REQUIRE(a[4].item == 8 && a[4].n == 2 * rows);
    const float offset = (float)a[2].f;
    for (size_t y = 0; y < rows; y++) {
        const float *restrict x = (const float *)a[0].data + y * columns;
        uint16_t *restrict codes = (uint16_t *)a[3].data + y * columns;
        const float multiplier = (float)((const double *)a[1].data)[y];
        _Alignas(64) float crossed[LANES] = {0}, squares[LANES] = {0};
#define ROUND_ONE(i)                                                                               \
    {                                                                                              \
        float t = fabsf(x[i]) * multiplier;                                                        \
        t = t < 32000 ? t : 32000;                                                                 \
        int32_t code = (int32_t)(t + offset);                                                      \
        crossed[lane] += (float)code * t;                                                          \
        squares[lane] += (float)code * (float)code;                                                \
        codes[i] = (uint16_t)MAX(2 * code - (x[i] < 0), 0);                                        \
    }
        size_t from = 0;
        for (; from + LANES <= columns; from += LANES) EACH_LANE ROUND_ONE(from + lane);
        for (size_t lane = 0; from + lane < columns; lane++) ROUND_ONE(from + lane);
        ((double *)a[4].data)[y] = lane_total(crossed);
        ((double *)a[4].data)[rows + y] = lane_total(squares);
    }
    return 0;
}

#else

static int64_t R(quantize)(const gw_arg *a) {
    const size_t n = a[0].n, columns = a[4].n;
    const float *row_z = a[3].data, *column_z = a[4].data;
    REQUIRE(a[3].item == 4 && a[4].item == 4 && columns && n % columns == 0 && n / columns == a[3].n);
    REQUIRE(bytes_of(a[5]) == sizeof(price) && a[6].n == n && a[6].item <= 4);
    REQUIRE(a[7].item == 8 && a[7].n == 1 + 2 * CENTROIDS);
    const real inverse = (real)(1 / a[1].f);
    window w;
    memset(w.states, 0, sizeof w.states);
    memcpy(&w.prices, a[5].data, sizeof(price));
    for (size_t from = 0; from < n; from += WINDOW) {
        const real *x = (const real *)a[0].data + from;
        const size_t run = MIN(n - from, WINDOW), padded = (run + LANES - 1) / LANES * LANES;
        for (size_t i = 0; i < run; i++) {
            real t = R(magnitude)(x[i]) * inverse;
            w.magnitude[i] = (float)(t < (real)0x1p28 ? t : (real)0x1p28);
            w.negative[i] = (int32_t)(R(bits)(x[i]) >> (8 * sizeof(real) - 1));
        }
        for (size_t at = 0, row = from / columns, column = from % columns; at < run; row++, column = 0) {
            const size_t part = MIN(run - at, columns - column);
            for (size_t i = 0; i < part; i++) w.z[at + i] = row_z[row] * column_z[column + i];
            at += part;
        }
        for (size_t i = run; i < padded; i++) w.magnitude[i] = w.z[i] = 0, w.negative[i] = 0;
        prefetch(x, WINDOW * sizeof(real), 4096);
        if (a[2].i) {
            round_on_trellis(&w, padded);
        } else {
            round_alone(&w, padded);
        }
        for (size_t i = run; i < padded; i++) w.level[i] = 0;
        measure(&w, padded, a[7].data);
        REQUIRE(!BY_SIZE(a[6].item, put_codes, &w, run, (uint8_t *)a[6].data + from * a[6].item));
    }
    return 0;
}

/* The mean of a row's magnitudes, each times its column's weight. Adds the row to `sums`. */
INLINE float R(scan_row)(const real *restrict x, size_t columns, real factor,
                         const float *restrict weights, float *restrict sums, int32_t *top) {
    _Alignas(64) float lanes[LANES] = {0};
    size_t from = 0;
    for (; from + LANES <= columns; from += LANES) {
        prefetch(x + from, 4096, LANES * sizeof(real));
        EACH_LANE lanes[lane] += (float)(R(magnitude)(x[from + lane]) * factor) * weights[from + lane];
    }
    for (size_t lane = 0; from + lane < columns; lane++)
        lanes[lane] += (float)(R(magnitude)(x[from + lane]) * factor) * weights[from + lane];
    const float mean = lane_total(lanes) / (float)columns, inverse = mean > 0x1p-80f ? 1 / mean : 0;
    int32_t most = *top;
    for (size_t i = 0; i < columns; i++) {
        float magnitude = (float)(R(magnitude)(x[i]) * factor);
        sums[i] += magnitude * inverse;
        most = MAX(most, key_f32(magnitude));
    }
    *top = most;
    return mean;
}

static int64_t R(margins)(const gw_arg *a) {
    const size_t rows = a[2].n, columns = a[3].n / 2;
    REQUIRE(a[2].item == 4 && a[3].item == 4 && columns && rows && a[0].n / columns == rows);
    const real *x = a[0].data, factor = (real)a[1].f;
    float *row_scales = a[2].data, *sums = a[3].data, *weights = sums + columns;
    int32_t top = 0;
    for (size_t i = 0; i < columns; i++) weights[i] = 1;
    /* A first look at some rows gives the weights with which to measure them all. */
    for (int pass = rows < 8; pass < 2; pass++) {
        const size_t stride = pass ? 1 : MAX(rows / 32, 1) | 1;
        memset(sums, 0, columns * sizeof *sums);
        for (size_t y = 0; y < rows; y += stride)
            row_scales[y] = R(scan_row)(x + y * columns, columns, factor, weights, sums, &top);
        double total = 0, weighted = 0;
        for (size_t i = 0; i < columns; i++) total += sums[i], weighted += sums[i] * weights[i];
        const float norm = total > 0 ? (float)((double)columns / total) : 0;
        for (size_t i = 0; i < columns; i++) {
            sums[i] *= norm;
            weights[i] = 1 / (sums[i] + 0.125f);
        }
        const float back = weighted > 0 ? (float)(total / weighted) : 0;
        for (size_t y = 0; pass && y < rows; y++) row_scales[y] *= back;
    }
    return top;
}

#endif
