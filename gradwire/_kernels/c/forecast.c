/* A matrix's curves: for each rank on a ladder, what its factors and its residual cost at each
 * step.
 *
 * Histograms are taken of the two factors, and of what a few ranks leave of a sample. The ranks in
 * between borrow the last of those, moved to their own energy.
 */
#include "histogram_curve.h"

static const uint16_t LADDER[] = {0,  1,  2,  3,  4,  5,  6,  8,   10,  13,  16,  20,
                                  25, 32, 40, 48, 64, 80, 96, 128, 160, 200, 256, 288};
enum { RUNGS = sizeof LADDER / sizeof *LADDER, FACTOR_ROWS = 8 };
/* Up to this size a grid's fixed bytes matter, and factors alone are another curve. */
enum { SMALL = 1 << 16 };
/* In bytes: the fields of each kind of block with its segment's, and those of each direction. */
enum { GRID_BYTES = 8, LOWRANK_BYTES = 12 };
static const float WEIGHT_BYTES = 1.1f;
/* The strengths are rough, so below this share of the energy only the sample knows what is left. */
static const float ROUGH_ENERGY = 3e-3f;

typedef struct {
    histograms histograms;
    lines rows, columns, directions;
    float residual[SAMPLE_VALUES], factor[SAMPLE_VALUES], line[SAMPLE_SIDE];
    curve anchor, sides[2];
} workspace;

typedef struct {
    const float *values, *left, *right, *strengths;
    shape shape;
    size_t rank;
    double energy;
    float unit, largest, zeros, framing;
} matrix;

/* About `count` lines: half of them evenly, half by energy, so that no strong line is missed. */
static void pick_lines(const float *energies, size_t all, size_t count, double energy, lines *out) {
    const float even = 0.5f * (float)count / (float)all,
                by_energy = (float)(0.5 * (double)count / energy);
    float due = 0.5f;
    out->all = all, out->count = 0;
    for (size_t i = 0; i < all && out->count < count; i++) {
        const float chance = count == all ? 1 : within(even + energies[i] * by_energy, even, 1);
        out->places[out->count] = (uint32_t)i, out->weights[out->count] = chance;
        due += chance;
        if (due >= 1 || (i + 1 == all && !out->count)) due--, out->count++;
    }
    for (size_t k = 0; k < out->count; k++) out->weights[k] = 1 / out->weights[k];
    const float fix = (float)all / total_of(out->weights, out->count);
    for (size_t k = 0; k < out->count; k++) out->weights[k] *= fix;
}

INLINE void gather(const float *restrict x, const lines *at, float *restrict out) {
    for (size_t k = 0; k < at->count; k++) out[k] = x[at->places[k]];
}

static void take_sample(const matrix *m, const float *energies, workspace *w) {
    const shape s = m->shape;
    const size_t size = MIN(MAX(s.size / 32, (size_t)SAMPLE_SIDE), (size_t)SAMPLE_VALUES);
    /* Rows are dearer to fetch than columns. */
    const size_t square = (size_t)sqrt((double)size / 2);
    const size_t columns = MIN(MIN(s.columns, size / MIN(s.rows, square)), (size_t)SAMPLE_SIDE);
    const size_t rows = MIN(MIN(s.rows, size / columns), (size_t)SAMPLE_SIDE);
    pick_lines(energies, s.rows, rows, m->energy, &w->rows);
    pick_lines(energies + s.rows, s.columns, columns, m->energy, &w->columns);
    for (size_t y = 0; y < w->rows.count; y++)
        gather(m->values + w->rows.places[y] * s.columns, &w->columns,
               w->residual + y * w->columns.count);
}

static void remove_direction(const matrix *m, size_t k, workspace *w) {
    const size_t width = w->columns.count;
    gather(m->right + k * m->shape.columns, &w->columns, w->line);
    for (size_t y = 0; y < w->rows.count; y++) {
        const float left = m->left[k * m->shape.rows + w->rows.places[y]] * m->strengths[k];
        float *restrict row = w->residual + y * width;
        for (size_t x = 0; x < width; x++) row[x] -= left * w->line[x];
    }
}

/* A direction's bits and relative error on one side, from a few that are spread over the rank. */
static void measure_factor(const float *factor, size_t rank, const lines *along, const constants *c,
                           workspace *w, curve *out) {
    const size_t count = MIN(rank, (size_t)FACTOR_ROWS);
    w->directions.all = rank, w->directions.count = count;
    for (size_t k = 0; k < count; k++) {
        w->directions.weights[k] = (float)rank / (float)count;
        gather(factor + k * rank / count * along->all, along, w->factor + k * along->count);
    }
    const quantizer q = {1, 0, 1, 1 - c->factor_rounding, false};
    measure_curve((sample){w->factor, &w->directions, along, 0}, q, c, &w->histograms, out);
    for (int k = 0; k < POINTS; k++)
        out->bits[k] /= (float)rank, out->errors[k] /= MAX(out->energy, 1e-30f);
}

/* Between points errors grow about twofold, and beyond the finest point a value costs half a bit
 * for each. */
INLINE float error_at(const float *errors, float point) {
    point = within(point, 0, POINTS - 1.001f);
    const float part = point - (float)(int)point;
    return between(errors, point - 0.34f * part * (1 - part));
}

INLINE float bits_at(const float *bits, float point) {
    return between(bits, within(point, 0, POINTS - 1.001f));
}

/* A stream's bytes, with its fields: a Rice code's or an entropy table's. */
INLINE float stream_bytes(float bits) {
    return bits / 8 + MIN(4 + bits * 0.008f, 24) + MIN(bits / 1100, 384);
}

/* What a rank leaves, and what its factors cost at each of their own steps. */
typedef struct {
    size_t rank;
    float energy; /* relative to the matrix's */
    const curve *shape;
    float bits[2][POINTS], noise[POINTS];
} rung;

static void add_direction(const matrix *m, size_t k, const workspace *w, rung *r) {
    const float strength = m->strengths[k],
                share = (float)((double)strength * strength / m->energy);
    float kept[POINTS];
    for (int side = 0; side < 2; side++) {
        const curve *own = w->sides + side;
        const float shift = 2 * (log2_of(strength / m->unit) + log2_of(own->unit));
        /* No code is wider than 1,500, which is this many half octaves. */
        const float finest = GW_UNIT_POINT - 22;
        for (int p = 0; p < POINTS; p++) {
            const float point = MAX((float)p - shift, finest), lost = error_at(own->errors, point);
            r->bits[side][p] += bits_at(own->bits, point);
            kept[p] = (side ? kept[p] : 1) * (1 - MIN(lost, 1));
        }
    }
    for (int p = 0; p < POINTS; p++) r->noise[p] += share * (1 - kept[p]);
}

/* Gives the factors' least step. */
static float draw_curve(const matrix *m, const rung *r, bool with_grid, const constants *c,
                        float *sizes, float *errors) {
    /* Noise in the factors is harmless while it is small beside the variance that a grid must code.
     */
    const float variance =
        (float)(m->energy / m->unit / m->unit / (double)m->shape.size) * r->energy;
    const float least = with_grid ? sqrtf(c->factor_noise * r->shape->flatness * variance) : 0;
    const float least_point = GW_UNIT_POINT + 2 * log2_of(least),
                finer = 2 * log2_of(c->factor_step);
    const float unit_ratio = r->shape->unit / m->unit;
    const float measured =
        r->shape->energy * unit_ratio * unit_ratio * (float)(m->unit / m->energy * m->unit);
    const float moved = 2 * log2_of(unit_ratio) - log2_of(measured);
    for (int p = 0; p < POINTS; p++) {
        float left = r->energy, size = 0;
        if (r->rank) {
            const float point = MAX((float)p + finer, least_point);
            size = m->framing + LOWRANK_BYTES + WEIGHT_BYTES * (float)r->rank;
            for (int side = 0; side < 2; side++)
                size += stream_bytes(bits_at(r->bits[side], point));
            left += error_at(r->noise, point);
        }
        if (with_grid && r->shape->energy) {
            const float point = (float)p - moved - log2_of(left);
            const float any = MIN(bits_at(r->shape->nonzeros, point), 1);
            size += any * (m->framing + GRID_BYTES + stream_bytes(bits_at(r->shape->bits, point)));
            left *= error_at(r->shape->errors, point) / r->shape->energy;
        }
        sizes[p] = size, errors[p] = within(left, 1e-30f, 1);
    }
    if (!r->rank) {
        /* At its coarsest a grid sends the largest value alone. */
        const float alone =
            m->framing + GRID_BYTES + 7 + log2_of((float)m->shape.size + m->zeros) / 8;
        const float rest =
            within((float)(1 - (double)m->largest * m->largest / m->energy), 1e-30f, 1);
        for (int p = 0; p < POINTS; p++)
            sizes[p] = MAX(sizes[p], alone), errors[p] = MIN(errors[p], rest);
    }
    for (int p = POINTS - 1; p--;)
        sizes[p] = MAX(sizes[p], sizes[p + 1]), errors[p] = MIN(errors[p], errors[p + 1]);
    return least * m->unit;
}

/* How many directions may pay at any step: those up to the last that holds more than its entries
 * would, as noise. Gives what each rank leaves of the energy, as far as the strengths say. */
static size_t useful_rank(const matrix *m, float *energies) {
    const float entries = (float)(m->shape.rows + m->shape.columns) / (float)m->shape.size;
    size_t useful = 0;
    double left = 1;
    energies[0] = 1;
    for (size_t k = 0; k < m->rank && m->strengths[k] > 0; k++) {
        const double share = (double)m->strengths[k] * m->strengths[k] / m->energy;
        left -= share;
        energies[k + 1] = (float)MAX(left, 1e-9);
        if (share > 1.5f * entries * left) useful = k + 1;
    }
    return useful;
}

size_t gw_forecast_bound(size_t rank) {
    size_t rungs = 1;
    while (rungs < RUNGS && LADDER[rungs - 1] < rank) rungs++;
    return 2 * rungs - 1;
}

size_t gw_forecast_scratch(void) { return sizeof(workspace) / sizeof(float) + 2; }

int64_t gw_forecast(f32_in values, u64_in shapes, f64_in survey, f32_in energies, f64_in spreads,
                    f64_in framing, u64_in found, f32_in directions, f32_in strengths,
                    bytes_in trellis, f32_in fitted, f64_out curves, f32_out sizes, f32_out errors,
                    f32_out scratch) {
    const constants c = READ_CONSTANTS(fitted);
    REQUIRE(scratch.n >= gw_forecast_scratch());
    workspace *w = (workspace *)(scratch.data + (uintptr_t)scratch.data / 4 % 2);
    int64_t count = 0;
    for (size_t number = 0; shapes.n; number++) {
        const shape s = TAKE_SHAPE(shapes);
        const double *surveyed = TAKE(survey, GW_SURVEY_FIELDS);
        matrix m = {.shape = s, .rank = *TAKE(found, 1), .energy = surveyed[GW_ENERGY]};
        REQUIRE(m.rank <= LADDER[RUNGS - 1]);
        m.values = TAKE(values, s.size), m.strengths = TAKE(strengths, m.rank);
        m.left = TAKE(directions, m.rank * s.rows), m.right = TAKE(directions, m.rank * s.columns);
        m.largest = (float)surveyed[GW_LARGEST], m.unit = unit_above(m.largest);
        m.zeros = within((float)((*TAKE(spreads, 1) - 1) * (double)s.size), 0, 1e30f);
        const bool may_use_trellis = *TAKE(trellis, 1);
        m.framing = (float)*TAKE(framing, 1);
        const float *line_energies = TAKE(energies, s.rows + s.columns);
        if (!(m.energy > 0) || m.framing < 0) continue;
        take_sample(&m, line_energies, w);
        float lefts[GW_MATMUL_SHORT_SIDE + 1];
        const size_t useful = useful_rank(&m, lefts);
        if (useful) {
            measure_factor(m.left, useful, &w->rows, &c, w, w->sides);
            measure_factor(m.right, useful, &w->columns, &c, w, w->sides + 1);
        }
        const float spread = log2_of(1 + m.zeros / (float)s.size);
        const quantizer q = {c.plain_step, c.plain_price, c.plain_cap,
                             m.zeros ? sqrtf(0.25f + c.slope * spread) / c.plain_step : 0,
                             may_use_trellis && s.size >= 64};
        /* A histogram is taken anew when the energy has fallen by this much. */
        const float fall = s.size > SMALL ? 0.6f : 0.25f;
        rung r = {.rank = 0};
        float anchored = 0;
        for (size_t k = 0; !k || r.rank < useful; k++) {
            for (; r.rank < MIN((size_t)LADDER[k], useful); r.rank++)
                remove_direction(&m, r.rank, w), add_direction(&m, r.rank, w, &r);
            r.energy = lefts[r.rank];
            if (k < 2 || r.energy < anchored * fall || r.energy < ROUGH_ENERGY) {
                curve *own = &w->anchor;
                measure_curve((sample){w->residual, &w->rows, &w->columns, m.zeros}, q, &c,
                              &w->histograms, own);
                r.shape = own, anchored = r.energy;
                if (r.energy < ROUGH_ENERGY)
                    r.energy = (float)((double)own->energy * own->unit * own->unit / m.energy);
            }
            for (int with_grid = !r.rank || s.size > SMALL; with_grid < 2; with_grid++, count++) {
                double *fields = TAKE(curves, GW_CURVE_FIELDS);
                float *own_sizes = TAKE(sizes, POINTS), *own_errors = TAKE(errors, POINTS);
                fields[GW_MATRIX] = (double)number, fields[GW_RANK] = (double)r.rank;
                fields[GW_WITH_GRID] = with_grid;
                fields[GW_LEAST_FACTOR_STEP] =
                    draw_curve(&m, &r, with_grid, &c, own_sizes, own_errors);
            }
        }
    }
    return count;
}
