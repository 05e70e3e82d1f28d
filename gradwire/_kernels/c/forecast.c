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

/* Sizes are taken as straight between points, and errors to grow about twofold. */
static const float STRAIGHT = 0, DOUBLING = 0.34f;

INLINE float value_at(const float *table, float point, float bend) {
    point = within(point, 0, POINTS - 1.001f);
    const float part = point - (float)(int)point;
    return between(table, point - bend * part * (1 - part));
}

/* out[p] = value_at(table, max(p + shift, least)) */
static void shift_curve(const float *restrict table, float shift, float least, float bend,
                        float *restrict out) {
    shift = within(shift, -2 * POINTS, 2 * POINTS), least = within(least, 0, POINTS - 1);
    const int whole = (int)(shift + 2 * POINTS) - 2 * POINTS;
    const int first = MIN(MAX((int)(least - shift + 1), 0), POINTS);
    const int end = MIN(MAX(POINTS - 1 - whole, first), POINTS);
    const float lowest = value_at(table, least, bend), straight = shift - (float)whole;
    const float part = straight - bend * straight * (1 - straight);
    for (int p = 0; p < POINTS; p++) out[p] = p < first ? lowest : table[POINTS - 1];
    for (int p = MAX(first, -whole); p < end; p++)
        out[p] = table[p + whole] + (table[p + whole + 1] - table[p + whole]) * part;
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
    /* No code is wider than 1,500, which is this many half octaves. */
    enum { FINEST = GW_UNIT_POINT - 22 };
    const float strength = m->strengths[k];
    const float share = (float)((double)strength * strength / m->energy);
    float bits[POINTS], lost[2][POINTS];
    for (int side = 0; side < 2; side++) {
        const curve *own = w->sides + side;
        const float shift = -2 * (log2_of(strength / m->unit) + log2_of(own->unit));
        shift_curve(own->bits, shift, FINEST, STRAIGHT, bits);
        shift_curve(own->errors, shift, FINEST, DOUBLING, lost[side]);
        for (int p = 0; p < POINTS; p++) r->bits[side][p] += bits[p];
    }
    for (int p = 0; p < POINTS; p++)
        r->noise[p] += share * (lost[0][p] + lost[1][p] - lost[0][p] * lost[1][p]);
}

/* The bytes of the factors alone, and the error that they leave. */
static void draw_factors(const matrix *m, const rung *r, float least_step, const constants *c,
                         float *sizes, float *errors) {
    const float least = GW_UNIT_POINT + 2 * log2_of(least_step),
                finer = 2 * log2_of(c->factor_step);
    const float fixed = m->framing + LOWRANK_BYTES + WEIGHT_BYTES * (float)r->rank;
    float bits[2][POINTS];
    for (int side = 0; side < 2; side++)
        shift_curve(r->bits[side], finer, least, STRAIGHT, bits[side]);
    shift_curve(r->noise, finer, least, DOUBLING, errors);
    for (int p = 0; p < POINTS; p++) {
        sizes[p] = fixed + stream_bytes(bits[0][p]) + stream_bytes(bits[1][p]);
        errors[p] += r->energy;
    }
}

/* Adds a grid for the error so far, which is taken to have the shape of the rung's residual. */
static void draw_grid(const matrix *m, const curve *own, float *sizes, float *errors) {
    const float ratio = own->unit / m->unit;
    const float energy = own->energy * ratio * ratio * (float)(m->unit / m->energy * m->unit);
    const float moved = log2_of(energy) - 2 * log2_of(ratio), shift = moved - log2_of(errors[0]);
    float nonzeros[POINTS], bits[POINTS], left[POINTS];
    shift_curve(own->nonzeros, shift, 0, STRAIGHT, nonzeros);
    shift_curve(own->bits, shift, 0, STRAIGHT, bits);
    shift_curve(own->errors, shift, 0, DOUBLING, left);
    /* Only where the factors' step moves too does each point have a shift of its own. */
    for (int p = 1; p < POINTS && nonzeros[p - 1]; p++) {
        if (errors[p] == errors[0]) continue;
        const float point = (float)p + moved - log2_of(errors[p]);
        nonzeros[p] = value_at(own->nonzeros, point, STRAIGHT);
        bits[p] = value_at(own->bits, point, STRAIGHT);
        left[p] = value_at(own->errors, point, DOUBLING);
    }
    for (int p = 0; p < POINTS; p++) {
        sizes[p] += MIN(nonzeros[p], 1) * (m->framing + GRID_BYTES + stream_bytes(bits[p]));
        errors[p] *= left[p] / own->energy;
    }
}

/* Gives the factors' least step. */
static float draw_curve(const matrix *m, const rung *r, bool with_grid, const constants *c,
                        float *sizes, float *errors) {
    /* Noise in factors is harmless while it is small beside the variance that a grid must code. */
    const float variance =
        (float)(m->energy / m->unit / m->unit / (double)m->shape.size) * r->energy;
    const float least = with_grid ? sqrtf(c->factor_noise * r->shape->flatness * variance) : 0;
    for (int p = 0; p < POINTS; p++) sizes[p] = 0, errors[p] = 1;
    if (r->rank) draw_factors(m, r, least, c, sizes, errors);
    if (with_grid && r->shape->energy) draw_grid(m, r->shape, sizes, errors);
    if (with_grid && !r->rank) {
        /* At its coarsest a grid sends the largest value alone. */
        const float alone =
            m->framing + GRID_BYTES + 7 + log2_of((float)m->shape.size + m->zeros) / 8;
        const float rest = (float)(1 - (double)m->largest * m->largest / m->energy);
        for (int p = 0; p < POINTS; p++)
            sizes[p] = MAX(sizes[p], alone), errors[p] = MIN(errors[p], rest);
    }
    return least * m->unit;
}

typedef struct {
    f64_out curves;
    f32_out sizes, odds;
    size_t matrix, count;
} curve_list;

static int64_t add_curve(const matrix *m, const rung *r, bool with_grid, const double *terms,
                         const constants *c, curve_list *list) {
    double *fields = TAKE(list->curves, GW_CURVE_FIELDS);
    float *restrict sizes = TAKE(list->sizes, POINTS), *restrict odds = TAKE(list->odds, POINTS);
    fields[GW_MATRIX] = (double)list->matrix, fields[GW_RANK] = (double)r->rank;
    fields[GW_WITH_GRID] = with_grid, fields[GW_STEP_UNIT] = m->unit;
    fields[GW_LEAST_FACTOR_STEP] = draw_curve(m, r, with_grid, c, sizes, odds);
    const float extra = (float)terms[GW_EXTRA_BYTES], share = (float)terms[GW_ENERGY_SHARE];
    for (int p = 0; p < POINTS; p++) {
        const float error = within(odds[p] * share, 0x1p-100f, 1 - 0x1p-24f);
        sizes[p] = log2_of(within(sizes[p] + extra, 1, 0x1p100f));
        odds[p] = log2_of(error / (1 - error));
    }
    for (int p = POINTS - 1; p--;)
        sizes[p] = MAX(sizes[p], sizes[p + 1]), odds[p] = MIN(odds[p], odds[p + 1]);
    list->count++;
    return 0;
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

static int64_t add_curves(const matrix *m, const double *terms, const constants *c, workspace *w,
                          curve_list *list) {
    float energies[GW_MATMUL_SHORT_SIDE + 1], anchored = 0;
    const size_t useful = useful_rank(m, energies), size = m->shape.size;
    if (useful) {
        measure_factor(m->left, useful, &w->rows, c, w, w->sides);
        measure_factor(m->right, useful, &w->columns, c, w, w->sides + 1);
    }
    const float spread = log2_of(1 + m->zeros / (float)size);
    const float dead_zone = m->zeros ? sqrtf(0.25f + c->slope * spread) / c->plain_step : 0;
    const quantizer q = {c->plain_step, c->plain_price, c->plain_cap, dead_zone,
                         terms[GW_TRELLIS_STEP] < INFINITY && size >= 64};
    /* A histogram is taken anew when the energy has fallen to this share. */
    const float fall = size > SMALL ? 0.6f : 0.25f;
    rung r = {.shape = &w->anchor};
    for (size_t k = 0; !k || r.rank < useful; k++) {
        for (; r.rank < MIN((size_t)LADDER[k], useful); r.rank++)
            remove_direction(m, r.rank, w), add_direction(m, r.rank, w, &r);
        r.energy = energies[r.rank];
        if (k < 2 || r.energy < anchored * fall || r.energy < ROUGH_ENERGY) {
            const sample residual = {w->residual, &w->rows, &w->columns, m->zeros};
            measure_curve(residual, q, c, &w->histograms, &w->anchor);
            const double unit = w->anchor.unit;
            if ((anchored = r.energy) < ROUGH_ENERGY)
                r.energy = (float)(w->anchor.energy * unit * unit / m->energy);
        }
        if (r.rank && size <= SMALL) REQUIRE(!add_curve(m, &r, false, terms, c, list));
        REQUIRE(!add_curve(m, &r, true, terms, c, list));
    }
    return 0;
}

size_t gw_forecast_bound(size_t rank) {
    size_t rungs = 1;
    while (rungs < RUNGS && LADDER[rungs - 1] < rank) rungs++;
    return 2 * rungs;
}

size_t gw_forecast_scratch(void) { return sizeof(workspace) / sizeof(float) + 2; }

int64_t gw_forecast(f32_in values, u64_in shapes, f64_in survey, f32_in energies, f64_in terms,
                    u64_in found, f32_in directions, f32_in strengths, f32_in fitted,
                    f64_out curves, f32_out sizes, f32_out odds, f32_out scratch) {
    const constants c = READ_CONSTANTS(fitted);
    REQUIRE(scratch.n >= gw_forecast_scratch());
    workspace *w = (workspace *)(scratch.data + (uintptr_t)scratch.data / 4 % 2);
    curve_list list = {curves, sizes, odds, 0, 0};
    for (; shapes.n; list.matrix++) {
        const shape s = TAKE_SHAPE(shapes);
        const double *surveyed = TAKE(survey, GW_SURVEY_FIELDS), *own = TAKE(terms, GW_TERMS);
        matrix m = {.shape = s, .rank = *TAKE(found, 1), .energy = surveyed[GW_ENERGY]};
        REQUIRE(m.rank <= LADDER[RUNGS - 1]);
        m.values = TAKE(values, s.size), m.strengths = TAKE(strengths, m.rank);
        m.left = TAKE(directions, m.rank * s.rows), m.right = TAKE(directions, m.rank * s.columns);
        m.largest = (float)surveyed[GW_LARGEST], m.unit = unit_above(m.largest);
        m.zeros = within((float)((own[GW_ENTRY_SPREAD] - 1) * (double)s.size), 0, 1e30f);
        m.framing = (float)own[GW_FRAMING];
        const float *line_energies = TAKE(energies, s.rows + s.columns);
        if (own[GW_HAS_OFFSET]) REQUIRE(!add_curve(&m, &(rung){0}, false, own, &c, &list));
        if (!own[GW_USED] || !(m.energy > 0)) continue;
        take_sample(&m, line_energies, w);
        REQUIRE(!add_curves(&m, own, &c, w, &list));
    }
    return (int64_t)list.count;
}
