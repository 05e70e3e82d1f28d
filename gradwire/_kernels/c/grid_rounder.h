/* Rounding the rows of one matrix to a grid, and measuring the error that this leaves. */
#ifndef GW_GRID_ROUNDER_H
#define GW_GRID_ROUNDER_H

#include "rounding.h"
#include "stream_table.h"

enum { CENTROIDS = 3 };
/* About this many values of a large matrix are measured. */
enum { MEASURED = 1 << 16 };
/* A trellis needs a few moves in each of its lanes to gain anything. On entries it sends a position
 * for every one, which pays only where few would round to zero. */
enum { TRELLIS_FROM_VALUES = 64, ENTRIES_TRELLIS_FROM_BITS = 5 };

/* In steps. An offset is a magnitude less its level. The first of each array is for all levels: the
 * sums of their squares, and of level * offset. The others count one level, and sum its offsets. */
typedef struct {
    double error, counts[1 + CENTROIDS], offsets[1 + CENTROIDS];
    size_t measured;
} level_sums;

typedef struct {
    const float *values, *scales;
    shape shape;
    gw_context_choice contexts;
    rounding rounding;
    bool entries;
    float step, largest;
    float z; /* for a scale of 1 */
    float mean_scale; /* stands for a row's where rows have no classes */
    const float *column_z;
} grid;

/* Chooses the contexts, the trellis and the prices. `scratch` needs a row's length and a window's.
 */
static int64_t set_up(grid *g, const double *settings, f32_in fitted, stream_table *streams,
                      f32_out scratch) {
    const constants c = READ_CONSTANTS(fitted);
    const shape s = g->shape;
    const float spread = (float)settings[GW_SPREAD];
    REQUIRE(!choose_for(streams, s, g->scales, settings[GW_CHOSEN_STEP], fitted, &g->contexts));
    const float bits = (float)g->contexts.typical_bits;
    g->entries = spread > 1;
    const bool trellis = settings[GW_MAY_USE_TRELLIS] && s.size >= TRELLIS_FROM_VALUES &&
                         bits > (g->entries ? ENTRIES_TRELLIS_FROM_BITS : c.trellis_from_bits);
    if (g->entries) g->contexts = NO_CONTEXTS;
    const float share = trellis ? c.trellis_step : c.plain_step, busy = within(bits - 0.9f, 0, 1);
    const float price =
        trellis ? c.trellis_price + (c.busy_trellis_price - c.trellis_price) * busy : c.plain_price;
    /* Finer steps than this are beyond float32's arithmetic. */
    g->step =
        within((float)settings[GW_STEP] * share, MAX(g->largest * 0x1p-23f, 0x1p-100f), 0x1p100f);
    /* An entry must also pay for its position. */
    const float dead_zone = sqrtf(0.25f + c.slope * within(log2_of(spread), 0, 16)) / share;
    g->rounding =
        (rounding){1 / g->step, within(trellis ? c.trellis_cap : c.plain_cap, 0.1f, 2),
                   g->entries ? dead_zone : 0, trellis, !(g->largest < g->step * NARROW_LEVELS)};
    g->z = g->step * price, g->mean_scale = total_of(g->scales, s.rows) / (float)s.rows;
    const size_t length = g->contexts.by_columns ? s.columns : WINDOW;
    float *column_z = TAKE(scratch, length);
    for (size_t i = 0; i < length; i++)
        column_z[i] = g->contexts.by_columns ? 1 / MAX(g->scales[s.rows + i], 0x1p-12f) : 1;
    g->column_z = column_z;
    return 0;
}

INLINE void add_level(const float *levels, const float *offsets, size_t n, int level,
                      level_sums *sums) {
    _Alignas(64) float counts[LANES] = {0}, totals[LANES] = {0};
#define ADD_ONE(i)                                                                                 \
    {                                                                                              \
        const int32_t mask = -(bits_of(levels[i]) == bits_of((float)level));                       \
        counts[lane] += float_of(bits_of(1) & mask);                                               \
        totals[lane] += float_of(bits_of(offsets[i]) & mask);                                      \
    }
    size_t from = 0;
    for (; from + LANES <= n; from += LANES) EACH_LANE ADD_ONE(from + lane);
    for (size_t lane = 0; from + lane < n; lane++) ADD_ONE(from + lane);
    sums->counts[level] += lane_total(counts), sums->offsets[level] += lane_total(totals);
}

INLINE int64_t measure(int size, const window *restrict w, const void *restrict codes, size_t n,
                       bool trellis, level_sums *sums) {
    _Alignas(64) float levels[WINDOW], offsets[WINDOW];
    for (size_t i = 0; i < n; i++) {
        const int32_t code = (int32_t)load(size, codes, i);
        const int32_t across = trellis ? (int32_t)w->levels[i] & INT32_MIN : 0;
        levels[i] = (float)(trellis ? code : (code + 1) >> 1);
        offsets[i] = float_of((bits_of(w->values[i]) & INT32_MAX) | across) - levels[i];
    }
    sums->error += dot(offsets, offsets, n), sums->measured += n;
    sums->counts[0] += dot(levels, levels, n), sums->offsets[0] += dot(levels, offsets, n);
    for (int k = 1; k <= CENTROIDS; k++) add_level(levels, offsets, n, k, sums);
    return 0;
}

INLINE int64_t count_nonzero(int size, const void *codes, size_t n) {
    uint16_t count = 0;
    for (size_t i = 0; i < n; i++) count += load(size, codes, i) != 0;
    return count;
}

#define BY_CODE_SIZE(item, f, ...)                                                                 \
    ((item) == 1 ? f(1, __VA_ARGS__) : (item) == 2 ? f(2, __VA_ARGS__) : f(4, __VA_ARGS__))

/* Rounds as many values as `codes` holds: those of the rows in `order`, or of every row if that is
 * NULL. Gives how many codes are not zero; on the trellis, only whether any is. */
NOT_INLINE size_t round_rows(const grid *g, const uint32_t *order, window *w, items_out codes,
                             level_sums *sums) {
    const rounding r = g->rounding;
    const bool by_rows = g->contexts.by_rows, by_columns = g->contexts.by_columns;
    /* Without classes, rows need not be told apart. */
    const size_t length = order || by_rows || by_columns ? g->shape.columns : g->shape.size;
    size_t row = 0, column = 0, nonzeros = 0;
    memset(w->states, 0, sizeof w->states);
    for (size_t from = 0; from < codes.n; from += WINDOW) {
        const size_t n = MIN(codes.n - from, WINDOW);
        void *out = (uint8_t *)codes.data + from * codes.item;
        const float *x = NULL;
        for (size_t at = 0, piece; at < n; at += piece, x += piece) {
            const size_t y = order ? MIN(order[row], g->shape.rows - 1) : row;
            const float z = g->z / MAX(by_rows ? g->scales[y] : g->mean_scale, g->z * 0x1p-40f);
            const float *column_z = g->column_z + (by_columns ? column : 0);
            x = g->values + y * length + column, piece = MIN(n - at, length - column);
            if (!r.trellis) {
                prefetch(x, WINDOW * sizeof *x, piece * sizeof *x);
                BY_CODE_SIZE(codes.item, round_alone, w, at, x, piece, z, column_z, r, out);
            } else if (r.wide) {
                take_targets(true, w, at, x, piece, z, column_z, r);
            } else {
                take_targets(false, w, at, x, piece, z, column_z, r);
            }
            if ((column += piece) == length) row++, column = 0;
        }
        if (r.trellis) {
            round_on_trellis(w, n, x);
            BY_CODE_SIZE(codes.item, put_levels, w, n, r.wide, out);
        }
        if (!r.trellis || !nonzeros)
            nonzeros += (size_t)BY_CODE_SIZE(codes.item, count_nonzero, out, n);
        /* An odd stride does not line up with the rows. */
        if (from / WINDOW % (codes.n / MEASURED | 1)) continue;
        if (r.trellis) {
            BY_CODE_SIZE(codes.item, measure, w, out, n, true, sums);
        } else {
            BY_CODE_SIZE(codes.item, measure, w, out, n, false, sums);
        }
    }
    return nonzeros;
}

typedef struct {
    float magnitudes[1 + CENTROIDS];
    size_t count;
    double error;
} levels;

/* The centroids that pay for their 32 bits, and the step that best fits the other levels. */
static levels fit_levels(const grid *g, const level_sums *sums, double nominal_step, float slope) {
    const double share = (double)g->shape.size / (double)MAX(sums->measured, 1);
    const double worth = 32 * slope * (nominal_step / g->step) * (nominal_step / g->step) / share;
    /* A sample may lack the highest levels, for which a small change of step is a large error. */
    const bool may_move = share == 1 || g->largest < 8 * g->step;
    double squares = sums->counts[0], crossed = sums->offsets[0], error = sums->error,
           least = INFINITY;
    levels best = {.count = 1}, trial = {0};
    for (size_t k = 0; k <= CENTROIDS; k++) {
        if (k) {
            const double shift = sums->offsets[k] / MAX(sums->counts[k], 1);
            trial.magnitudes[k] = (float)(((double)k + shift) * g->step);
            error -= shift * sums->offsets[k];
            squares -= (double)(k * k) * sums->counts[k], crossed -= (double)k * sums->offsets[k];
        }
        const bool moves = may_move && squares >= 1 && crossed * crossed > 1e-3 * error * squares;
        const double gain = moves ? crossed / squares : 0, left = MAX(error - gain * crossed, 0);
        trial.magnitudes[0] = (float)((1 + gain) * g->step);
        trial.count = k + 1, trial.error = left * share * g->step * g->step;
        if (!k || left + (double)k * worth < least) least = left + (double)k * worth, best = trial;
    }
    return best;
}

INLINE size_t table_of(const grid *g, const stream_table *streams, size_t y, size_t x) {
    if (g->contexts.tables == 1) return 0;
    const int sum = streams->row_classes.data[y] + streams->column_classes.data[x];
    return (size_t)MIN(MAX(sum - (int)g->contexts.floor, 0), (int)g->contexts.tables - 1);
}

#endif
