/* One pass over each matrix, for all that decides which ways of coding it are worth measuring. */
#include "matrices.h"

/* Sums are moved to float64 this often. A table of distinct values stays a quarter full. */
enum { RUN = 1024, SLOTS = 4 * GW_MOST_DISTINCT };

typedef struct {
    double total, energy;
    size_t zeros;
    int32_t largest, used_bits;
} totals;

/* Gives the run's energy, and adds its squares to those of its columns. */
INLINE float scan(const float *restrict x, size_t n, float *restrict columns, totals *t) {
    int32_t largest = 0, used = 0, zeros = 0;
    prefetch(x, 8192, n * sizeof *x);
    for (size_t i = 0; i < n; i++) {
        const int32_t key = bits_of(x[i]) & INT32_MAX;
        largest = MAX(largest, key), used |= key, zeros += !key;
    }
    t->largest = MAX(t->largest, largest), t->used_bits |= used, t->zeros += (size_t)zeros;
    if (!used) return 0;
    _Alignas(64) float sums[LANES] = {0}, squares[LANES] = {0};
#define ADD_ONE(i) (sums[lane] += x[i], squares[lane] += x[i] * x[i], columns[i] += x[i] * x[i])
    size_t from = 0;
    for (; from + LANES <= n; from += LANES) EACH_LANE ADD_ONE(from + lane);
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
        for (size_t at = 0; at < width; at += RUN)
            rows[y] += scan(x + y * width + at, MIN(width - at, RUN), columns + at, &t);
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
        out[GW_LARGEST] = float_of(t.largest);
        out[GW_MEAN] = t.total / (double)s.size;
        out[GW_ENERGY] = t.energy;
        out[GW_NONZEROS] = (double)(s.size - t.zeros);
        out[GW_LIVE_ROWS] = count_live(rows, s.rows);
        out[GW_LIVE_COLUMNS] = count_live(columns, s.columns);
        out[GW_FRACTION_BITS] = 23 - __builtin_ctz((unsigned)t.used_bits | 1 << 23);
        out[GW_DISTINCT] = (double)count_distinct(x, s, rows, t.zeros);
    }
    return 0;
}
