/* Eigenvectors of a symmetric matrix: reflections make it tridiagonal, and shifted QR steps then
 * make it diagonal. Both are also applied to the rows of an identity matrix.
 */
#include "matrices.h"

enum { MOST = GW_MATMUL_SHORT_SIDE, MOST_STEPS = 30 };
/* What is left off the diagonal costs little, so a squared correlation below this is left alone. */
static const double NEGLIGIBLE = 1e-4;
/* The matrix is scaled to a largest entry near 1, and smaller squares than this are rounding. */
static const float TINY = 1e-20f;

/* out = v m, for the rows of m from `first` on. */
INLINE void combine(const float *restrict v, const float *restrict m, size_t first, size_t n,
                    float *restrict out) {
    for (size_t x = 0; x < n; x++) out[x] = 0;
    for (size_t y = first; y < n; y++)
        for (size_t x = 0; x < n; x++) out[x] += v[y] * m[y * n + x];
}

static void make_tridiagonal(float *restrict a, size_t n, float *restrict rows, double *diagonal,
                             double *beside) {
    _Alignas(64) float v[MOST], p[MOST], q[MOST];
    for (size_t k = 0; k < n; k++) {
        for (size_t x = 0; x < n; x++) v[x] = x > k ? a[k * n + x] : 0;
        const float square = dot(v, v, n);
        diagonal[k] = a[k * n + k], beside[k] = 0;
        if (!(square > TINY)) continue;
        /* The reflection I - v v^T leaves only one entry of the row beside the diagonal. */
        const float norm = copysignf(sqrtf(square), v[k + 1]);
        const float scale = 1 / sqrtf(square + norm * v[k + 1]);
        beside[k] = -norm, v[k + 1] += norm;
        for (size_t x = 0; x < n; x++) v[x] *= scale;
        combine(v, a, k + 1, n, p);
        combine(v, rows, k + 1, n, q);
        const float half = dot(v, p, n) / 2;
        for (size_t x = 0; x < n; x++) p[x] -= half * v[x];
        for (size_t y = k + 1; y < n; y++) {
            for (size_t x = 0; x < n; x++) {
                a[y * n + x] -= v[y] * p[x] + p[y] * v[x];
                rows[y * n + x] -= v[y] * q[x];
            }
        }
    }
}

INLINE void rotate(float *restrict x, float *restrict y, size_t n, float cosine, float sine) {
    for (size_t i = 0; i < n; i++) {
        const float u = x[i], v = y[i];
        x[i] = cosine * u + sine * v;
        y[i] = cosine * v - sine * u;
    }
}

/* One step on the places from `first` to `last`, with Wilkinson's shift. */
static void qr_step(double *d, double *e, size_t first, size_t last, float *rows, size_t n) {
    const double half = (d[last - 1] - d[last]) / 2, square = e[last - 1] * e[last - 1];
    const double shift = d[last] - square / (half + copysign(sqrt(half * half + square), half));
    double x = d[first] - shift, bulge = e[first];
    for (size_t k = first; k < last; k++) {
        const double length = sqrt(x * x + bulge * bulge);
        if (!(length > 1e-100)) return;
        const double c = x / length, s = bulge / length;
        if (k > first) e[k - 1] = length;
        const double mixed = s * (d[k + 1] - d[k]) + 2 * c * e[k];
        d[k] += s * mixed, d[k + 1] -= s * mixed;
        x = e[k] = c * mixed - e[k];
        if (k + 1 < last) bulge = s * e[k + 1], e[k + 1] *= c;
        rotate(rows + k * n, rows + (k + 1) * n, n, (float)c, (float)s);
    }
}

INLINE bool coupled(const double *d, const double *e, size_t k) {
    return e[k] * e[k] > NEGLIGIBLE * fabs(d[k] * d[k + 1]) + TINY;
}

int64_t gw_eigenvectors(f32_in matrix, f32_out values, f32_out vectors, f32_out scratch) {
    const size_t n = values.n;
    REQUIRE(n && n <= MOST && matrix.n == n * n && vectors.n == n * n && scratch.n >= n * n);
    const float unit = unit_above(largest_of(matrix.data, n * n)), scale = 1 / unit;
    for (size_t i = 0; i < n * n; i++)
        scratch.data[i] = matrix.data[i] * scale, vectors.data[i] = 0;
    for (size_t i = 0; i < n; i++) vectors.data[i * n + i] = 1;
    double diagonal[MOST], beside[MOST];
    make_tridiagonal(scratch.data, n, vectors.data, diagonal, beside);
    for (size_t last = n - 1; last; last--) {
        for (int step = 0; step < MOST_STEPS && coupled(diagonal, beside, last - 1); step++) {
            size_t first = last - 1;
            while (first && coupled(diagonal, beside, first - 1)) first--;
            qr_step(diagonal, beside, first, last, vectors.data, n);
        }
    }
    for (size_t i = 0; i < n; i++) values.data[i] = (float)diagonal[i] * unit;
    return 0;
}
