/* A matrix's strongest directions, by subspace iteration.
 *
 * The matrix is seen as wide: `short` rows of `long` values, whichever way it lies in memory. Rows
 * in the short space are multiplied through it to the long space, made orthonormal, and multiplied
 * back. A rotation that diagonalizes their Gram matrix then sorts them by strength.
 */
#include "matrices.h"

/* A cold start first iterates on this many runs of lines, which are an eighth of the matrix. */
enum { RUNS = 8 };
/* Directions weaker than this share of the strongest are mostly the rounding of rough products. */
static const float FAINTEST = 1e-3f;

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

static matrix product(matrix p, matrix q, bool rough, float *out, bytes_out scratch) {
    gw_matmul(ARRAY(f32_in, p.data, p.height * p.width), p.turned,
              ARRAY(f32_in, q.data, q.height * q.width), q.turned, p.width, rough,
              ARRAY(f32_out, out, p.height * q.width), scratch);
    return rows_at(out, p.height, q.width);
}

/* A rough `rows` times `m`, which is read in the order in which it lies. */
static matrix times(matrix rows, matrix m, float *out, bytes_out scratch) {
    if (!m.turned) return product(rows, m, true, out, scratch);
    return transposed(product(transposed(m), transposed(rows), true, out, scratch));
}

static void gram_of(matrix rows, float scale, float *out) {
    const size_t n = rows.height, width = rows.width;
    for (size_t y = 0; y < n; y++) {
        for (size_t x = 0; x <= y; x++) {
            const float sum = dot(rows.data + y * width, rows.data + x * width, width);
            out[y * n + x] = out[x * n + y] = sum * scale * scale;
        }
    }
}

INLINE void rotate(float *restrict x, float *restrict y, size_t n, float cosine, float sine) {
    for (size_t i = 0; i < n; i++) {
        const float u = x[i], v = y[i];
        x[i] = cosine * u - sine * v;
        y[i] = sine * u + cosine * v;
    }
}

/* Jacobi's method: finds an orthonormal rotation R, and makes the Gram matrix G into R G R^T. What
 * is left off the diagonal costs little, so a correlation of 2% is left alone. */
static void diagonalize(float *g, float *r, size_t n) {
    for (size_t i = 0; i < n * n; i++) r[i] = 0;
    for (size_t i = 0; i < n; i++) r[i * n + i] = 1;
    for (int sweep = 0, rotated = 1; rotated && sweep < 12; sweep++) {
        rotated = 0;
        for (size_t p = 0; p < n; p++) {
            for (size_t q = p + 1; q < n; q++) {
                const double off = g[p * n + q], first = g[p * n + p], second = g[q * n + q];
                if (!(off * off > 4e-4 * fabs(first * second))) continue;
                const double half = (second - first) / 2, root = sqrt(half * half + off * off);
                const double tangent = off / (half < 0 ? half - root : half + root);
                const double cosine = 1 / sqrt(1 + tangent * tangent);
                rotate(g + p * n, g + q * n, n, (float)cosine, (float)(tangent * cosine));
                rotate(r + p * n, r + q * n, n, (float)cosine, (float)(tangent * cosine));
                g[p * n + p] = (float)(first - tangent * off);
                g[q * n + q] = (float)(second + tangent * off);
                g[p * n + q] = g[q * n + p] = 0;
                for (size_t k = 0; k < n; k++)
                    g[k * n + p] = g[p * n + k], g[k * n + q] = g[q * n + k];
                rotated = 1;
            }
        }
    }
}

typedef struct {
    float *gram, *mixer, *rotation, *sorted; /* each a square of the rank */
    double *elimination;
    float *shorts[3], *longs, *lines;
    bytes_out products;
} workspace;

/* What makes the rows orthonormal, as a rough product sees them: with their Gram matrix L L^T, it
 * is L^-1. A row that adds nothing to those before it gets zeros. */
static matrix orthonormalizer(matrix m, const workspace *w) {
    const size_t n = m.height;
    const float *gram = product(m, transposed(m), true, w->gram, w->products).data;
    /* Elimination on [G | I]. Of row k, only n + 1 places from the diagonal on are still live. */
    double *rows = w->elimination;
    for (size_t y = 0; y < n; y++)
        for (size_t x = 0; x < n; x++)
            rows[2 * n * y + x] = gram[n * y + x], rows[2 * n * y + n + x] = x == y;
    for (size_t k = 0; k < n; k++) {
        const double *restrict row = rows + 2 * n * k, pivot = row[k];
        const bool usable = pivot > 1e-5 * gram[n * k + k] && pivot > 1e-36;
        const double scale = usable ? 1 / sqrt(pivot) : 0;
        for (size_t x = 0; x < n; x++) w->mixer[n * k + x] = (float)(row[n + x] * scale);
        for (size_t y = k + 1; usable && y < n; y++) {
            double *restrict other = rows + 2 * n * y, factor = row[y] * scale * scale;
            for (size_t x = k + 1; x <= n + k; x++) other[x] -= factor * row[x];
        }
    }
    return rows_at(w->mixer, n, n);
}

/* From orthonormal rows in the long space back to the short. `longs` is left as it is, and the
 * mixer that makes it orthonormal stays in the workspace. */
static matrix pull_back(matrix longs, matrix wide, const workspace *w) {
    const matrix mixer = orthonormalizer(longs, w);
    const matrix raw = times(longs, transposed(wide), w->shorts[1], w->products);
    return product(mixer, raw, false, w->shorts[2], w->products);
}

INLINE void scale_by(matrix m, float factor) {
    for (size_t i = 0; i < m.height * m.width; i++) m.data[i] *= factor;
}

/* Orthonormal rows, divided by `unit` so that their product with the matrix is near 1. */
static matrix orthonormal(matrix shorts, float unit, const workspace *w) {
    scale_by(shorts, 1 / unit);
    const matrix mixer = orthonormalizer(shorts, w);
    scale_by(mixer, 1 / unit);
    return product(mixer, shorts, false, w->shorts[0], w->products);
}

/* out = factor * x + a fixed pattern of signs of this size, so that bytes repeat. */
static void add_signs(const float *x, float factor, float size, size_t n, float *out) {
    for (size_t i = 0; i < n; i++) {
        const float sign = float_of(bits_of(size) | (int32_t)(noise(0, (uint32_t)i) & 1u << 31));
        out[i] = x ? factor * x[i] + sign : sign;
    }
}

INLINE size_t run_length(size_t length, size_t rank) {
    return MAX(MAX(length / (RUNS * 8), MIN(length / RUNS, rank / 2)), 1);
}

/* Rows in the short space that lean towards the strong directions. */
static matrix cold_start(matrix wide, size_t rank, size_t passes, float unit, const workspace *w) {
    const matrix signs = rows_at(w->shorts[0], rank, wide.height);
    add_signs(NULL, 0, 1 / unit, rank * wide.height, signs.data);
    if (passes > 2) return signs;
    /* With only one whole iteration to come, one on a part of the matrix is well worth its time. */
    const size_t run = run_length(wide.width, rank);
    const matrix part = {w->lines, wide.height, RUNS * run, wide.turned};
    for (size_t k = 0; k < RUNS; k++) {
        const size_t from = k * (wide.width / RUNS);
        if (wide.turned) {
            memcpy(part.data + k * run * wide.height, wide.data + from * wide.height,
                   run * wide.height * sizeof(float));
        }
        for (size_t y = 0; !wide.turned && y < wide.height; y++) {
            memcpy(part.data + y * part.width + k * run, wide.data + y * wide.width + from,
                   run * sizeof(float));
        }
    }
    const matrix found = pull_back(times(signs, part, w->longs, w->products), part, w);
    /* The signs stay in, faintly, for what that part of the matrix does not show. */
    const size_t n = rank * wide.height;
    add_signs(found.data, 1, largest_of(found.data, n) * 1e-3f + unit * 1e-9f, n, found.data);
    return orthonormal(found, unit, w);
}

/* The first product, from an earlier basis. It has no rows if that sees next to nothing. */
static matrix warm_start(matrix wide, size_t rank, const float *basis, float unit, double energy,
                         const workspace *w) {
    const matrix start = rows_at(w->shorts[0], rank, wide.height);
    /* Some of the signs are added, or lines that were empty last time would not be seen at all. */
    const float faint = 0.01f / sqrtf((float)wide.height);
    add_signs(basis, 1 / unit, faint / unit, rank * wide.height, start.data);
    const matrix longs = times(start, wide, w->longs, w->products);
    /* A random basis would see rank / height of the energy. */
    const double seen = (double)dot(longs.data, longs.data, rank * wide.width) * unit * unit;
    const bool sees = seen > 0.02 * energy * (double)rank / (double)wide.height && seen < 1e300;
    return sees ? longs : (matrix){0};
}

/* Diagonalizes the Gram matrix of `n` rows, and leaves the rotation's strongest `rank` rows in
 * `sorted`, with zeros for those that are too faint. */
static matrix strongest(size_t n, size_t rank, float unit, float *strengths, const workspace *w) {
    diagonalize(w->gram, w->rotation, n);
    for (size_t k = 0; k < rank; k++) {
        size_t best = 0;
        for (size_t i = 1; i < n; i++)
            best = w->gram[i * n + i] > w->gram[best * n + best] ? i : best;
        const float strength = sqrtf(within(w->gram[best * n + best], 0, 1e30f)) * unit;
        strengths[k] = !k || strength > strengths[0] * FAINTEST ? strength : 0;
        w->gram[best * n + best] = -1;
        for (size_t i = 0; i < n; i++)
            w->sorted[k * n + i] = strengths[k] ? w->rotation[best * n + i] : 0;
    }
    return rows_at(w->sorted, rank, n);
}

INLINE void divide_rows(matrix m, const float *strengths) {
    for (size_t k = 0; k < m.height; k++)
        scale_by(rows_at(m.data + k * m.width, 1, m.width), strengths[k] ? 1 / strengths[k] : 0);
}

static void find_thin(matrix wide, size_t rank, float unit, float *shorts, float *longs,
                      float *strengths, const workspace *w) {
    if (wide.turned) {
        transpose(wide.data, (shape){wide.width, wide.height, 0}, w->lines);
        wide = rows_at(w->lines, wide.height, wide.width);
    }
    gram_of(wide, 1 / unit, w->gram);
    const matrix rotation = strongest(wide.height, rank, unit, strengths, w);
    memcpy(shorts, rotation.data, rank * wide.height * sizeof *shorts);
    divide_rows(rotation, strengths);
    product(rotation, wide, false, longs, w->products);
}

static void iterate(matrix wide, matrix found, size_t passes, float unit, float *shorts,
                    float *longs, float *strengths, const workspace *w) {
    const size_t rank = found.height;
    matrix back = pull_back(found, wide, w);
    for (size_t done = 2; done < passes; done += 2) {
        found = times(orthonormal(back, unit, w), wide, w->longs, w->products);
        back = pull_back(found, wide, w);
    }
    gram_of(back, 1 / unit, w->gram);
    const matrix rotation = strongest(rank, rank, unit, strengths, w);
    const matrix both =
        product(rotation, rows_at(w->mixer, rank, rank), false, w->gram, w->products);
    product(both, found, false, longs, w->products);
    divide_rows(rotation, strengths);
    product(rotation, back, false, shorts, w->products);
}

/* Lays the workspace out from `start`, and gives how many floats it takes. */
static size_t lay_out(shape s, size_t rank, float *start, workspace *w) {
    const size_t height = MIN(s.rows, s.columns), width = MAX(s.rows, s.columns);
    const bool thin = height <= GW_THIN;
    const size_t square = thin ? height * height : rank * rank;
    size_t at = 0;
#define CLAIM(count)                                                                               \
    (at += ((count) + 15) / 16 * 16, (float *)start_at(at - ((count) + 15) / 16 * 16))
#define start_at(offset) (((uintptr_t)start + 63) / 64 * 64 + (offset) * sizeof(float))
    w->gram = CLAIM(square), w->mixer = CLAIM(square);
    w->rotation = CLAIM(square), w->sorted = CLAIM(square);
    w->elimination = (double *)CLAIM(4 * square);
    for (int k = 0; k < 3; k++) w->shorts[k] = CLAIM(rank * height);
    w->longs = CLAIM(thin ? 0 : rank * width);
    w->lines = CLAIM(thin ? s.size : RUNS * run_length(width, rank) * height);
    w->products = (bytes_out){(uint8_t *)CLAIM(gw_matmul_scratch() / 4), gw_matmul_scratch(), 1};
    return at + 16;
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

int64_t gw_find_directions(f32_in values, u64_in shapes, f64_in survey, u64_in ranks, size_t passes,
                           bytes_in warm, f32_in bases, f32_out directions, f32_out strengths,
                           f32_out scratch) {
    while (shapes.n) {
        const shape s = TAKE_SHAPE(shapes);
        const bool turned = s.rows > s.columns;
        const matrix wide = {(float *)TAKE(values, s.size), MIN(s.rows, s.columns),
                             MAX(s.rows, s.columns), turned};
        const double *surveyed = TAKE(survey, GW_SURVEY_FIELDS);
        const size_t rank = *TAKE(ranks, 1);
        REQUIRE(rank <= MIN(wide.height, (size_t)GW_MATMUL_SHORT_SIDE));
        const float *basis = *TAKE(warm, 1) ? TAKE(bases, rank * wide.height) : NULL;
        float *left = TAKE(directions, rank * s.rows), *right = TAKE(directions, rank * s.columns);
        float *shorts = turned ? right : left, *longs = turned ? left : right;
        float *own = TAKE(strengths, rank);
        if (!rank) continue;
        workspace w;
        REQUIRE(lay_out(s, rank, scratch.data, &w) <= scratch.n);
        const float unit = unit_above((float)surveyed[GW_LARGEST]);
        if (wide.height <= GW_THIN) {
            find_thin(wide, rank, unit, shorts, longs, own, &w);
            continue;
        }
        matrix found = {0};
        if (basis) found = warm_start(wide, rank, basis, unit, surveyed[GW_ENERGY], &w);
        if (!found.height)
            found = times(cold_start(wide, rank, passes, unit, &w), wide, w.longs, w.products);
        iterate(wide, found, passes, unit, shorts, longs, own, &w);
    }
    return 0;
}
