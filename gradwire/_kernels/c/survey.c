/* One pass over each matrix, for all that decides which ways of coding it are worth measuring. */
#include "matrices.h"

#define HOOKS survey.h
#include "simd/hooks.h"

/* Sums are moved to float64 this often. A table of distinct values stays a quarter full. */
enum { RUN = 1024, SLOTS = 4 * GW_MOST_DISTINCT };

typedef struct {
    double total, energy;
    size_t zeros;
    int32_t largest, used_bits;
} totals;

/* Gives the run's energy, and adds its squares to those of its columns. Meanwhile it fetches what
 * lies ahead of both `sources`. */
INLINE float scan(const float *restrict x, size_t n, const float *sources[2],
                  float *restrict columns, totals *t) {
    int32_t largest = 0, used = 0, zeros = 0;
    for (size_t i = 0; i < n; i++) {
        const int32_t key = bits_of(x[i]) & INT32_MAX;
        largest = MAX(largest, key), used |= key, zeros += !key;
    }
    t->largest = MAX(t->largest, largest), t->used_bits |= used, t->zeros += (size_t)zeros;
    if (!used) return 0;
    _Alignas(64) float sums[LANES] = {0}, squares[LANES] = {0};
#define ADD_ONE(i) (sums[lane] += x[i], squares[lane] += x[i] * x[i], columns[i] += x[i] * x[i])
    size_t from = 0;
    for (; from + LANES <= n; from += LANES) {
        prefetch(sources[0] + from, 2048, 1), prefetch(sources[1] + from, 2048, 1);
        EACH_LANE ADD_ONE(from + lane);
    }
    for (size_t lane = 0; from + lane < n; lane++) ADD_ONE(from + lane);
    const float energy = lane_total(squares);
    t->total += lane_total(sums), t->energy += energy;
    return energy;
}

static totals scan_rows(const float *x, size_t height, size_t width, float *rows, float *columns) {
    totals t = {0};
    memset(columns, 0, width * sizeof *columns);
    for (size_t y = 0; y < height; y++) {
        rows[y] = 0;
        for (size_t at = 0; at < width; at += RUN) {
            const float *run = x + y * width + at;
            rows[y] +=
                scan(run, MIN(width - at, RUN), (const float *[]){run, run}, columns + at, &t);
        }
    }
    return t;
}

/* Zero counts once, if it occurs. Ordinary data is given up on within a few hundred values. */
static size_t count_distinct(const float *x, shape s, const float *row_energies, bool zeros) {
    uint32_t slots[SLOTS] = {0};
    size_t count = zeros;
    for (size_t y = 0; y < s.rows; y++) {
        for (size_t i = 0; row_energies[y] && i < s.columns; i++) {
            const uint32_t bits = (uint32_t)bits_of(x[y * s.columns + i]);
            if (!(bits << 1)) continue;
            size_t slot = (bits * 0x9E3779B1u) / (UINT32_MAX / SLOTS + 1);
            while (slots[slot] && slots[slot] != bits) slot = (slot + 1) % SLOTS;
            if (!slots[slot] && ++count > GW_MOST_DISTINCT) return count;
            slots[slot] = bits;
        }
    }
    return count;
}

INLINE double count_live(const float *energies, size_t n) {
    size_t live = 0;
    for (size_t i = 0; i < n; i++) live += energies[i] != 0;
    return (double)live;
}

static void sum_up(const float *x, shape s, totals t, const float *rows, const float *columns,
                   double *out) {
    out[GW_LARGEST] = float_of(t.largest);
    out[GW_MEAN] = t.total / (double)s.size;
    out[GW_ENERGY] = t.energy;
    out[GW_NONZEROS] = (double)(s.size - t.zeros);
    out[GW_LIVE_ROWS] = count_live(rows, s.rows);
    out[GW_LIVE_COLUMNS] = count_live(columns, s.columns);
    out[GW_FRACTION_BITS] = 23 - __builtin_ctz((unsigned)t.used_bits | 1 << 23);
    out[GW_DISTINCT] = (double)count_distinct(x, s, rows, t.zeros);
}

int64_t gw_survey(f32_in values, u64_in shapes, f32_out energies, f64_out survey, f32_out scratch) {
    while (shapes.n) {
        const shape s = TAKE_SHAPE(shapes);
        const float *x = TAKE(values, s.size);
        float *rows = TAKE(energies, s.rows), *columns = TAKE(energies, s.columns);
        double *out = TAKE(survey, GW_SURVEY_FIELDS);
        totals t;
        if (is_narrow(s)) {
            REQUIRE(scratch.n >= s.size);
            transpose(x, s, scratch.data);
            t = scan_rows(scratch.data, s.columns, s.rows, columns, rows);
        } else {
            t = scan_rows(x, s.rows, s.columns, rows, columns);
        }
        sum_up(x, s, t, rows, columns, out);
    }
    return 0;
}

INLINE bool all_zero(const float *x, size_t n) {
    int32_t any = bits_of(x[0]);
    if (any) return false;
    for (size_t i = 0; i < n; i++) any |= bits_of(x[i]);
    return !any;
}

/* The sum goes to `run`, and to `out` past the cache, which spares reading what it overwrites. */
INLINE void blend_run(const float *x, float factor, const float *y, size_t n, float *restrict run,
                      float *out) {
    size_t i = simd_blend_past_cache(x, factor, y, n, run, out);
    NO_OVERLAP for (; i < n; i++) out[i] = run[i] = factor * x[i] + y[i];
}

int64_t gw_blend_and_survey(f32_in x, double factor, f32_in y, size_t columns, f32_out out,
                            f32_out energies, f64_out survey) {
    REQUIRE(columns && x.n && x.n % columns == 0 && y.n == x.n && out.n == x.n);
    const shape s = {x.n / columns, columns, x.n};
    REQUIRE(!is_narrow(s) && energies.n == s.rows + columns && survey.n == GW_SURVEY_FIELDS);
    float *of_rows = energies.data, *of_columns = of_rows + s.rows;
    _Alignas(64) float run[RUN];
    totals t = {0};
    memset(energies.data, 0, bytes_of(energies));
    for (size_t row = 0; row < s.rows; row++) {
        for (size_t column = 0; column < columns; column += RUN) {
            const size_t at = row * columns + column, n = MIN(columns - column, RUN);
            const float *sources[2] = {x.data + at, y.data + at};
            /* An embedding's dead rows are only read, so their pages stay clean, or never exist. */
            if (all_zero(sources[1], n) && all_zero(sources[0], n)) {
                if (!all_zero(out.data + at, n)) memset(out.data + at, 0, n * sizeof *out.data);
                t.zeros += n;
                continue;
            }
            blend_run(sources[0], (float)factor, sources[1], n, run, out.data + at);
            of_rows[row] += scan(run, n, sources, of_columns + column, &t);
        }
    }
    simd_finish_stores();
    sum_up(out.data, s, t, of_rows, of_columns, survey.data);
    return 0;
}
