/* The encoder's side of the `grid` block: rounding that weighs error against bits, alone or along
 * the trellis.
 *
 * Let t be a magnitude in steps, and z the step over the local scale. Level c is taken to cost
 * (z c)^2 squared steps in bits, as under a normal density, once the caller has scaled z. With the
 * error, that makes w (c - t / w)^2 and a constant, where w = 1 + z^2: so a value is rounded as if
 * it were t / w, with weight w. Outliers are rarer than that says, so z t is capped.
 */
#ifndef real
#include "lanes.h"
#include "trellis.h"

/* A trellis is closed at its best state after this many values, so its decisions stay in L1. */
enum { WINDOW = 128 * LANES, RUN = 256, CENTROIDS = 3, MEASURE_ALL = 1 << 17 };

_Static_assert(LANES == (int)TRELLISES, "each lane runs one trellis");

typedef struct {
    _Alignas(64) float value[WINDOW], z[WINDOW];
    _Alignas(64) int32_t below[WINDOW], decisions[WINDOW], code[WINDOW];
    _Alignas(64) int32_t states[LANES];
    uintptr_t next; /* where the next window's values lie */
} window;

typedef struct {
    const float *row_z, *column_z;
    size_t columns;
    float cap;
    bool trellis;
} settings;

typedef union {
    float value;
    int32_t bits;
} single;

/* Choices made on the bits. Given conditional floats, compilers branch or multiply the cases. */
INLINE float chosen(bool first, float x, float y) {
    single a = {.value = x}, b = {.value = y};
    a.bits = (a.bits & -(int32_t)first) | (b.bits & ~-(int32_t)first);
    return a.value;
}

INLINE float masked(float x, bool keep) { return chosen(keep, x, 0); }

INLINE float weight_of(float t, float z, float cap) {
    /* Subtracting the bits from a constant gives a reciprocal to within an eighth. */
    single inverse = {.value = t > 1 ? t : 1};
    inverse.bits = 0x7EF311C7 - inverse.bits;
    z = z < cap * inverse.value ? z : cap * inverse.value;
    return 1 + z * z;
}

static void round_alone(window *restrict w, size_t n, float cap) {
    for (size_t i = 0; i < n; i++) {
        const float t = fabsf(w->value[i]);
        const int32_t level = (int32_t)(t / weight_of(t, w->z[i], cap) + 0.5f);
        w->below[i] = level;
        w->code[i] = MAX(2 * level - (w->value[i] < 0), 0);
    }
}

/* The cost of each kind of branch, for RUN values: [state's parity][branch's parity].
 *
 * The four levels around a value have the four remainders modulo 4, and a remainder says which
 * branches may take a level: on the positive side, 0 and 2 are parities 0 and 1 of even states, and
 * 3 and 1 those of odd states. The negative side swaps the states. */
INLINE void price_branches(window *restrict w, size_t from, size_t n, float cap,
                           float branches[restrict 2][2][RUN]) {
    _Alignas(64) float weights[RUN], pulls[RUN];
    for (size_t i = 0; i < n; i++) {
        const float t = fabsf(w->value[from + i]);
        weights[i] = weight_of(t, w->z[from + i], cap);
        w->below[from + i] = (int32_t)(t / weights[i]);
    }
    for (size_t i = 0; i < n; i++)
        pulls[i] = 2 * (fabsf(w->value[from + i]) - weights[i] * (float)w->below[from + i]);
    for (size_t i = 0; i < n; i++) {
        const int32_t below = w->below[from + i];
        /* Costs are less that of level `below`. Under level 0 lies level 0 for the odd states, and
         * then level 1 across zero, which may stand in for level 2. */
        const float up = weights[i] - pulls[i], under = weights[i] + pulls[i];
        const float second = 2 * (weights[i] + up), down = masked(under, below != 0);
        const bool across = (below == 0) & (under < second);
        const float far = chosen(across, under, second);
        const bool odd = below & 1, high = below & 2, negative = w->value[from + i] < 0;
        const float turned[4] = {masked(down, odd), masked(up, !odd), chosen(odd, up, far),
                                 chosen(odd, far, down)};
        float by_remainder[4];
        UNROLL for (int k = 0; k < 4; k++) by_remainder[k] = chosen(high, turned[k ^ 2], turned[k]);
        UNROLL for (int k = 0; k < 4; k++) {
            const int remainder = k < 2 ? 2 * k : 7 - 2 * k;
            branches[k / 2][k % 2][i] =
                chosen(negative, by_remainder[3 - remainder], by_remainder[remainder]);
        }
        w->decisions[from + i] = across << STATES;
    }
}

/* Viterbi's search. States s and s + 4 lead to the same two states. Each stage is a short loop of
 * its own, since one long chain of dependent steps would leave the processor mostly idle. */
static void search(window *restrict w, size_t n, float cap, float costs[restrict STATES][LANES]) {
    for (size_t from = 0; from < n; from += RUN) {
        _Alignas(64) float branches[2][2][RUN];
        const size_t run = MIN(n - from, RUN);
        price_branches(w, from, run, cap, branches);
        for (size_t i = 0; i < run; i += LANES) {
            prefetch((const void *)w->next, 4 * (from + i), 1);
            EACH_LANE {
                float next[STATES];
                int32_t decided = w->decisions[from + i + lane];
                UNROLL for (int k = 0; k < STATES; k++) {
                    const int s = k / 2, parity = k % 2,
                              to = (int)next_state((uint32_t)s, (uint32_t)parity);
                    const float low = costs[s][lane] + branches[s & 1][parity][i + lane];
                    const float high = costs[s + 4][lane] + branches[s & 1][1 - parity][i + lane];
                    next[to] = high < low ? high : low;
                    decided = high < low ? decided | 1 << to : decided;
                }
                UNROLL for (int s = 0; s < STATES; s++) costs[s][lane] = next[s];
                w->decisions[from + i + lane] = decided;
            }
        }
    }
}

/* Leaves in `below` each value's level, which is -1 where it lies across zero. */
static void round_on_trellis(window *restrict w, size_t n, float cap) {
    _Alignas(64) float costs[STATES][LANES];
    _Alignas(64) int32_t states[LANES] = {0};
    for (int s = 0; s < STATES; s++) EACH_LANE costs[s][lane] = w->states[lane] == s ? 0 : 1e30f;
    search(w, n, cap, costs);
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
            const int32_t to = states[lane], decided = w->decisions[from + lane],
                          high = decided >> to & 1;
            const int32_t s = 0x13132020 >> 4 * to & 3, parity = (0x3C >> to & 1) ^ high;
            states[lane] = s + 4 * high;
            const int32_t side = (s & 1) ^ (w->value[from + lane] < 0);
            const int32_t lowest = w->below[from + lane] - 1,
                          level = MAX(lowest + ((2 * parity - side - lowest) & 3), 0);
            const bool across = (level == 2) & (decided >> STATES);
            w->below[from + lane] = level - 3 * across;
            w->code[from + lane] = level - across;
        }
    }
}

/* Adds to `sums` the squared error, then each centroid's count, then each one's sum of errors. */
static void measure(const window *restrict w, size_t n, double *sums) {
    _Alignas(64) float lanes[1 + 2 * CENTROIDS][LANES] = {{0}};
    for (size_t from = 0; from < n; from += LANES) {
        EACH_LANE {
            const int32_t level = w->below[from + lane], magnitude = level < 0 ? -level : level;
            const float t = fabsf(w->value[from + lane]);
            const float error = t - masked(2 * t, level < 0) - (float)magnitude;
            lanes[0][lane] += error * error;
            UNROLL for (int k = 1; k <= CENTROIDS; k++) {
                lanes[k][lane] += masked(1, magnitude == k);
                lanes[CENTROIDS + k][lane] += masked(error, magnitude == k);
            }
        }
    }
    for (int k = 0; k <= 2 * CENTROIDS; k++) sums[k] += lane_total(lanes[k]);
}

INLINE int64_t put_codes(int size, const window *restrict w, size_t n, void *restrict codes) {
    for (size_t i = 0; i < n; i++) store(size, codes, i, (uint32_t)w->code[i]);
    return 0;
}

#define TEMPLATE "grid_quantize.c"
#include "each_real.h"

int64_t gw_grid_quantize(reals_in matrix, double step, bool trellis, f32_in row_z, f32_in column_z,
                         double cap, items_out codes, bool measure_errors, gw_grid_errors *result) {
    const size_t n = matrix.n, columns = column_z.n;
    REQUIRE(columns && n % columns == 0 && n / columns == row_z.n);
    REQUIRE(codes.n == n && codes.item <= 4);
    const settings s = {row_z.data, column_z.data, columns, (float)cap, trellis};
    double sums[1 + 2 * CENTROIDS] = {0};
    BY_REAL(matrix.item, quantize, matrix.data, 1 / step, s, codes, measure_errors ? sums : NULL);
    *result = (gw_grid_errors){sums[0], sums[1], sums[2], sums[3], sums[4], sums[5], sums[6]};
    return 0;
}

#else

static void R(quantize)(const real *matrix, real inverse, settings s, items_out codes,
                        double *sums) {
    const size_t n = codes.n, columns = s.columns;
    const real most = (real)0x1p28;
    window w;
    size_t measured = 0;
    memset(w.states, 0, sizeof w.states);
    for (size_t from = 0; from < n; from += WINDOW) {
        const real *x = matrix + from;
        const size_t run = MIN(n - from, WINDOW), padded = (run + LANES - 1) / LANES * LANES;
        for (size_t i = 0; i < run; i++) {
            const real t = x[i] * inverse;
            const word key = (word)MIN(R(key)(t), R(key)(most));
            w.value[i] = (float)R(from_bits)(key | (R(bits)(t) & ~MAGNITUDE_MASK));
        }
        for (size_t at = 0, row = from / columns, column = from % columns; at < run;
             row++, column = 0) {
            const size_t part = MIN(run - at, columns - column);
            for (size_t i = 0; i < part; i++) w.z[at + i] = s.row_z[row] * s.column_z[column + i];
            at += part;
        }
        for (size_t i = run; i < padded; i++) w.value[i] = w.z[i] = 0;
        w.next = (uintptr_t)x + WINDOW * sizeof(real);
        if (s.trellis) {
            round_on_trellis(&w, padded, s.cap);
        } else {
            round_alone(&w, padded, s.cap);
        }
        for (size_t i = run; i < padded; i++) w.below[i] = 0;
        /* An odd stride does not line up with the rows. */
        if (sums && (n < MEASURE_ALL || from / WINDOW % 5 == 0)) {
            measure(&w, padded, sums);
            measured += run;
        }
        BY_SIZE(codes.item, put_codes, &w, run, (uint8_t *)codes.data + from * codes.item);
    }
    for (size_t k = 0; k <= 2 * CENTROIDS && measured; k++) sums[k] *= (double)n / (double)measured;
}

#endif
