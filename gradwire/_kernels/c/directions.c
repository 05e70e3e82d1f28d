/* A matrix's strongest directions, by subspace iteration.
 *
 * The matrix is seen as wide: `short` rows of `long` values, whichever way it lies in memory. Rows
 * in the short space are multiplied through it to the long space, made orthonormal, and multiplied
 * back, by `power_step`. A rotation that diagonalizes their Gram matrix then sorts them by
 * strength.
 */
#include "matrices.h"

/* A cold start first iterates on one line in PART, but on at least so many for each direction. */
enum { PART = 8, LINES_PER_DIRECTION = 4 };
/* Directions weaker than this share of the strongest are mostly the rounding of the products. */
static const float FAINTEST = 1e-3f;
/* The share of the energy from which on that rounding shows in what the directions leave. */
static const double NEARLY_ALL = 0.9997;

/* `height` rows of `width` values; if `turned`, stored by columns. */
typedef struct {
    float *data;
    size_t height, width;
    bool turned;
} matrix;

INLINE matrix transposed(matrix m) { return (matrix){m.data, m.width, m.height, !m.turned}; }
INLINE matrix rows_at(float *data, size_t height, size_t width) {
    return (matrix){data, height, width, false};
}
#define ITEMS(type, m) ARRAY(type, (m).data, (m).height *(m).width)

/* `p` is stored by rows. */
static matrix product(matrix p, matrix q, float *out) {
    const matrix result = rows_at(out, p.height, q.width);
    gw_matmul(ITEMS(f32_in, p), ITEMS(f32_in, q), q.turned, p.width, ITEMS(f32_out, result));
    return result;
}

typedef struct {
    matrix gram, mixer, rotation, sorted; /* each a square of the rank */
    double *elimination;
    matrix start, raw, back, longs; /* each a row for each direction */
    float *lines; /* a copy of some, and their `places` */
    loose64 *places;
    const float *energies; /* of the columns of the wide matrix */
    f32_out step;
    float multiplier; /* which makes the matrix's values into integers */
} workspace;

/* What makes rows orthonormal: with their Gram matrix L L^T, it is L^-1. A row that adds nothing to
 * those before it gets zeros. */
static matrix orthonormalizer(const workspace *w) {
    const size_t n = w->gram.height;
    const float *gram = w->gram.data;
    /* Elimination on [G | I]. Of row k, only n + 1 places from the diagonal on are still live. */
    double *rows = w->elimination;
    for (size_t y = 0; y < n; y++)
        for (size_t x = 0; x < n; x++)
            rows[2 * n * y + x] = gram[n * y + x], rows[2 * n * y + n + x] = x == y;
    for (size_t k = 0; k < n; k++) {
        const double *restrict row = rows + 2 * n * k, pivot = row[k];
        const bool usable = pivot > 1e-5 * gram[n * k + k] && pivot > 1e-36;
        const double scale = usable ? 1 / sqrt(pivot) : 0;
        for (size_t x = 0; x < n; x++) w->mixer.data[n * k + x] = (float)(row[n + x] * scale);
        for (size_t y = k + 1; usable && y < n; y++) {
            double *restrict other = rows + 2 * n * y, factor = row[y] * scale * scale;
            for (size_t x = k + 1; x <= n + k; x++) other[x] -= factor * row[x];
        }
    }
    return w->mixer;
}

/* From `start` to `longs`, and from those, made orthonormal, to `back`. `longs` is left as it is,
 * and `mixer` makes it orthonormal. Gives its energy. The matrix's unit is NORM / `multiplier`. */
static float there_and_back(matrix wide, const workspace *w) {
    gw_power_step(ITEMS(f32_in, wide), wide.turned ? wide.height : wide.width, wide.turned,
                  w->multiplier, ITEMS(f32_in, w->start),
                  ARRAY(f32_out, w->longs.data, w->longs.height * wide.width),
                  ITEMS(f32_out, w->raw), ITEMS(f32_out, w->gram), w->step);
    product(orthonormalizer(w), w->raw, w->back.data);
    float energy = 0;
    for (size_t k = 0; k < w->gram.height; k++) energy += w->gram.data[k * (w->gram.width + 1)];
    return energy;
}

static void start_from_back(const workspace *w) {
    product(w->back, transposed(w->back), w->gram.data);
    product(orthonormalizer(w), w->back, w->start.data);
}

/* out = x + a fixed pattern of signs of this size, so that bytes repeat. */
static void add_signs(const float *x, float size, matrix out) {
    for (size_t i = 0; i < out.height * out.width; i++) {
        const float sign = float_of(bits_of(size) | (int32_t)(noise(0, (uint32_t)i) & 1u << 31));
        out.data[i] = x ? x[i] + sign : sign;
    }
}

INLINE size_t part_width(size_t width, size_t rank) {
    return MAX(width / PART, MIN(width, LINES_PER_DIRECTION * rank));
}

/* The places of the `count` largest of `n` energies, in order. Those within a few percent tie. */
static void choose_largest(const float *energies, size_t n, size_t count, loose64 *places) {
    enum { LEAST_BIT = 1 << 18 };
    int32_t border = 0;
    size_t above = 0;
    for (int32_t bit = 1 << 30; bit >= LEAST_BIT; bit /= 2) {
        size_t reach = 0;
        for (size_t i = 0; i < n; i++) reach += bits_of(energies[i]) >= (border | bit);
        if (reach >= count) border |= bit;
        if (reach < count) above = reach;
    }
    size_t taken = 0, ties = count - above;
    for (size_t i = 0; i < n && taken < count; i++) {
        const int32_t level = bits_of(energies[i]) & -LEAST_BIT;
        if (level > border || (level == border && ties && ties--)) places[taken++] = i;
    }
    while (taken < count) places[taken++] = 0;
}

/* The columns of `wide` that have the most energy. */
static matrix strongest_part(matrix wide, const workspace *w) {
    const size_t count = part_width(wide.width, w->start.height), h = wide.height;
    const loose64 *places = w->places;
    float *out = w->lines;
    choose_largest(w->energies, wide.width, count, w->places);
    for (size_t x = 0; wide.turned && x < count; x++)
        memcpy(out + x * h, wide.data + places[x] * h, h * sizeof *out);
    for (size_t y = 0; !wide.turned && y < h; y++)
        for (size_t x = 0; x < count; x++)
            out[y * count + x] = wide.data[y * wide.width + places[x]];
    return (matrix){out, h, count, wide.turned};
}

/* Makes `start` lean towards the strong directions. */
static void cold_start(matrix wide, size_t passes, const workspace *w) {
    add_signs(NULL, 1, w->start);
    if (passes > 2) return;
    /* With only one whole iteration to come, one on a part of the matrix is well worth its time,
     * and so is a second if the part is small. */
    const matrix part = strongest_part(wide, w);
    there_and_back(part, w);
    if (part.width <= wide.width / 4) start_from_back(w), there_and_back(part, w);
    /* The signs stay in, faintly, for what that part of the matrix does not show. */
    const float largest = largest_of(w->back.data, w->back.height * w->back.width);
    add_signs(w->back.data, largest * 1e-3f + 1e-9f, w->back);
    start_from_back(w);
}

/* The first iteration, from an earlier basis. False if that sees next to nothing of `energy`. */
static bool warm_start(matrix wide, const float *basis, double energy, const workspace *w) {
    /* Some of the signs are added, or lines that were empty last time would not be seen at all. */
    add_signs(basis, 0.01f / sqrtf((float)wide.height), w->start);
    /* A restored basis may hold anything. */
    if (!(largest_of(w->start.data, w->start.height * wide.height) < 1e3f)) return false;
    /* A random basis would see rank / height of the energy. */
    return there_and_back(wide, w) > 0.02 * energy * (double)w->start.height / (double)wide.height;
}

/* The strongest `rank` eigenvectors of `gram`, with zeros for those that are too faint. */
static matrix strongest(size_t rank, float *strengths, const workspace *w) {
    const size_t n = w->gram.height;
    float squares[GW_MATMUL_SHORT_SIDE];
    gw_eigenvectors(ITEMS(f32_in, w->gram), ARRAY(f32_out, squares, n), ITEMS(f32_out, w->rotation),
                    ITEMS(f32_out, w->sorted));
    for (size_t k = 0; k < rank; k++) {
        size_t best = 0;
        for (size_t i = 1; i < n; i++) best = squares[i] > squares[best] ? i : best;
        const float strength = sqrtf(within(squares[best], 0, 1e38f));
        strengths[k] = !k || strength > strengths[0] * FAINTEST ? strength : 0;
        squares[best] = -INFINITY;
        for (size_t i = 0; i < n; i++)
            w->sorted.data[k * n + i] = strengths[k] ? w->rotation.data[best * n + i] : 0;
    }
    return rows_at(w->sorted.data, rank, n);
}

static matrix divide_rows(matrix m, const float *strengths) {
    for (size_t k = 0; k < m.height; k++) {
        const float factor = strengths[k] ? 1 / strengths[k] : 0;
        for (size_t x = 0; x < m.width; x++) m.data[k * m.width + x] *= factor;
    }
    return m;
}

static void find_thin(matrix wide, size_t rank, float *shorts, float *longs, float *strengths,
                      const workspace *w) {
    if (wide.turned) {
        transpose(wide.data, (shape){wide.width, wide.height, 0}, w->lines);
        wide = rows_at(w->lines, wide.height, wide.width);
    }
    /* Rows this few and long would leave most of a product's panel idle. */
    for (size_t y = 0, n = wide.height; y < n; y++) {
        for (size_t x = 0; x <= y; x++)
            w->gram.data[y * n + x] = w->gram.data[x * n + y] =
                dot(wide.data + y * wide.width, wide.data + x * wide.width, wide.width);
    }
    const matrix rotation = strongest(rank, strengths, w);
    memcpy(shorts, rotation.data, rank * wide.height * sizeof *shorts);
    product(divide_rows(rotation, strengths), wide, longs);
}

/* As large as `power_step` allows. */
static float multiplier_for(const double *surveyed) {
    const double top = within((float)surveyed[GW_LARGEST], 0x1p-100f, 0x1p100f);
    const double norm = sqrt(MIN(surveyed[GW_ENERGY], GW_POWER_RUN * top * top));
    return (float)(GW_POWER_NORM / MAX(norm, 2 * top));
}

static void iterate(matrix wide, const float *basis, double energy, size_t passes, float *shorts,
                    float *longs, float *strengths, const workspace *w) {
    const size_t rank = w->start.height;
    const float unit = GW_POWER_NORM / w->multiplier;
    if (!basis || !warm_start(wide, basis, energy / unit / unit, w)) {
        cold_start(wide, passes, w);
        there_and_back(wide, w);
    }
    for (size_t done = 2; done < passes; done += 2) {
        start_from_back(w);
        there_and_back(wide, w);
    }
    product(w->back, transposed(w->back), w->gram.data);
    const matrix rotation = strongest(rank, strengths, w);
    product(product(rotation, w->mixer, w->gram.data), w->longs, longs);
    product(divide_rows(rotation, strengths), w->back, shorts);
    for (size_t k = 0; k < rank; k++) strengths[k] *= unit;
}

/* One more iteration, in float32, on the directions that were found. It is for a matrix that they
 * nearly exhaust, where the rounding of the integer products would be most of what is left. */
static void refine(matrix wide, size_t rank, float *shorts, float *longs, float *strengths,
                   workspace w) {
    while (rank && !strengths[rank - 1]) rank--;
    if (!rank) return;
    w.gram.height = w.gram.width = w.mixer.height = w.mixer.width = rank;
    w.rotation.height = w.rotation.width = w.sorted.height = w.sorted.width = rank;
    const matrix found = product(rows_at(shorts, rank, wide.height), wide, longs);
    product(found, transposed(found), w.gram.data);
    const matrix unit_rows = product(orthonormalizer(&w), found, w.longs.data);
    const matrix back = product(unit_rows, transposed(wide), w.back.data);
    product(back, transposed(back), w.gram.data);
    const matrix rotation = strongest(rank, strengths, &w);
    product(rotation, unit_rows, longs);
    product(divide_rows(rotation, strengths), back, shorts);
}

/* Takes whole cache lines from `*at`. */
static matrix claim(uintptr_t *at, size_t height, size_t width) {
    const matrix m = rows_at((float *)*at, height, width);
    *at += (height * width * sizeof(float) + 63) / 64 * 64;
    return m;
}

/* Lays the workspace out from `start`, and gives how many floats it takes. */
static size_t lay_out(shape s, size_t rank, float *start, workspace *w) {
    const size_t height = MIN(s.rows, s.columns), width = MAX(s.rows, s.columns);
    const bool thin = height <= GW_THIN;
    const size_t n = thin ? height : rank, step = thin ? 0 : gw_power_step_scratch(height, rank);
    const uintptr_t first = ((uintptr_t)start + 63) / 64 * 64;
    uintptr_t at = first;
    w->gram = claim(&at, n, n), w->mixer = claim(&at, n, n);
    w->rotation = claim(&at, n, n), w->sorted = claim(&at, n, n);
    w->elimination = (double *)claim(&at, n, 4 * n).data;
    w->start = claim(&at, rank, height), w->raw = claim(&at, rank, height);
    w->back = claim(&at, rank, height), w->longs = transposed(claim(&at, width, thin ? 0 : rank));
    w->step = ARRAY(f32_out, claim(&at, 1, step).data, step);
    w->lines = claim(&at, height, thin ? width : part_width(width, rank)).data;
    w->places = (loose64 *)claim(&at, thin ? 0 : 2, part_width(width, rank)).data;
    return (at - first + 64) / sizeof(float);
}

int64_t gw_find_directions_scratch(u64_in shapes, u64_in ranks) {
    size_t most = 0;
    while (shapes.n) {
        const shape s = TAKE_SHAPE(shapes);
        const size_t rank = *TAKE(ranks, 1);
        most = MAX(most, rank ? lay_out(s, rank, NULL, &(workspace){0}) : 0);
    }
    return (int64_t)most;
}

int64_t gw_find_directions(f32_in values, u64_in shapes, f64_in survey, f32_in energies,
                           u64_in ranks, size_t passes, bytes_in warm, f32_in bases,
                           f32_out directions, f32_out strengths, f32_out scratch) {
    while (shapes.n) {
        const shape s = TAKE_SHAPE(shapes);
        const bool turned = s.rows > s.columns;
        const matrix wide = {(float *)TAKE(values, s.size), MIN(s.rows, s.columns),
                             MAX(s.rows, s.columns), turned};
        const double *surveyed = TAKE(survey, GW_SURVEY_FIELDS);
        const float *of_lines = TAKE(energies, s.rows + s.columns);
        const size_t rank = *TAKE(ranks, 1);
        REQUIRE(rank <= MIN(wide.height, (size_t)GW_MATMUL_SHORT_SIDE));
        const float *basis = *TAKE(warm, 1) ? TAKE(bases, rank * wide.height) : NULL;
        float *left = TAKE(directions, rank * s.rows), *right = TAKE(directions, rank * s.columns);
        float *shorts = turned ? right : left, *longs = turned ? left : right;
        float *own = TAKE(strengths, rank);
        if (!rank) continue;
        workspace w;
        REQUIRE(lay_out(s, rank, scratch.data, &w) <= scratch.n);
        w.energies = of_lines + (turned ? 0 : s.rows);
        w.multiplier = multiplier_for(surveyed);
        if (wide.height <= GW_THIN) {
            find_thin(wide, rank, shorts, longs, own, &w);
        } else {
            iterate(wide, basis, surveyed[GW_ENERGY], passes, shorts, longs, own, &w);
            if (dot(own, own, rank) > NEARLY_ALL * surveyed[GW_ENERGY])
                refine(wide, rank, shorts, longs, own, w);
        }
    }
    return 0;
}
