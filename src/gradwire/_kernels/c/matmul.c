/* Products of float32 matrices, one of whose outer sides is short.
 *
 * BLAS does this no faster, and with threads that the caller cannot control: beside a training step
 * that kept the cores busy, their spinning made encoding ten times slower. Each sum here runs in
 * ascending order, at every level. A `rough` product first rounds both operands to 12 significant
 * bits, which makes each multiplication exact, so that fusing it with the addition changes nothing.
 */
#include "kernel.h"

enum { LANES = VECTOR_BYTES / 4, VECTORS = 3, PANEL = VECTORS * LANES };
enum { ROWS = VECTOR_BYTES == 64 ? 8 : 4, DEPTH = 128, SHORT = 288 };

typedef float vector __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));

typedef struct {
    const uint32_t *data;
    size_t down, across; /* strides */
} matrix;

INLINE uint32_t rounded(uint32_t bits, bool rough) {
    /* What is below 2^-60 goes too, since its products could be subnormal and so inexact. */
    return !rough ? bits : (int32_t)(bits & 0x7FFFFFFF) < 67 << 23 ? 0 : (bits + 0x800) & ~0xFFFu;
}

/* Copies an h by w piece into rows of `stride`, and pads it with zeros to `padded` by `width`. */
INLINE void copy_piece(matrix m, size_t top, size_t left, size_t h, size_t w, size_t padded,
                       size_t width, const size_t stride, bool rough, uint32_t *restrict out) {
    const uint32_t *from = m.data + top * m.down + left * m.across;
    if (h < padded || w < width) memset(out, 0, padded * stride * sizeof *out);
    for (size_t y = 0; m.across == 1 && y < h; y++) {
        if (w == stride) {
            for (size_t x = 0; x < stride; x++)
                out[y * stride + x] = rounded(from[y * m.down + x], rough);
        } else {
            for (size_t x = 0; x < w; x++)
                out[y * stride + x] = rounded(from[y * m.down + x], rough);
        }
    }
    if (m.across == 1) return;
    for (size_t x = 0; x < w; x++) {
        _Pragma("GCC unroll 4") for (size_t y = 0; y < h; y++) out[y * stride + x] =
            from[x * m.across + y];
    }
    for (size_t i = 0; rough && i < h * stride; i++) out[i] = rounded(out[i], true);
}

INLINE vector multiply_add(float x, vector y, vector sum, bool rough) {
#if defined(GW_AVX512)
    if (rough) return _mm512_fmadd_ps(_mm512_set1_ps(x), y, sum);
#elif defined(GW_AVX2)
    if (rough) return _mm256_fmadd_ps(_mm256_set1_ps(x), y, sum);
#endif
    (void)rough;
    return sum + x * y;
}

/* out += p q, for ROWS rows and `vectors` vectors. */
INLINE void tile(const int vectors, bool rough, const float *p, const float *q, size_t depth,
                 float *out, size_t stride) {
    vector sums[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = ((vector *)(out + r * stride))[v];
    }
    for (size_t k = 0; k < depth; k++) {
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = multiply_add(
                p[r * DEPTH + k], ((const vector *)(q + k * PANEL))[v], sums[r][v], rough);
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < vectors; v++)((vector *)(out + r * stride))[v] = sums[r][v];
    }
}

INLINE void add_piece(bool rough, const uint32_t *p, const uint32_t *q, size_t depth, size_t h,
                      size_t w, float *out, size_t stride) {
    float edge[ROWS][PANEL];
    const bool ragged = h < ROWS || w % LANES;
    if (ragged) memset(edge, 0, sizeof edge);
    for (size_t y = 0; ragged && y < h; y++) memcpy(edge[y], out + y * stride, w * sizeof *out);
    UNROLL for (size_t vectors = 1; vectors <= VECTORS; vectors++) {
        if ((w + LANES - 1) / LANES == vectors)
            tile((int)vectors, rough, (const void *)p, (const void *)q, depth, ragged ? *edge : out,
                 ragged ? PANEL : stride);
    }
    for (size_t y = 0; ragged && y < h; y++) memcpy(out + y * stride, edge[y], w * sizeof *out);
}

INLINE void multiply(matrix p, matrix q, size_t h, size_t inner, size_t w, bool rough, float *out,
                     uint32_t *scratch) {
    /* The short operand is copied whole, and the long one a piece at a time as it streams past. */
    _Alignas(64) uint32_t piece[DEPTH * PANEL];
    for (size_t k = 0; k < inner; k += DEPTH) {
        const size_t depth = MIN(inner - k, DEPTH);
        if (h <= w) {
            copy_piece(p, 0, k, h, depth, (h + ROWS - 1) / ROWS * ROWS, depth, DEPTH, rough,
                       scratch);
            for (size_t x = 0; x < w; x += PANEL) {
                copy_piece(q, k, x, depth, MIN(w - x, PANEL), depth, PANEL, PANEL, rough, piece);
                for (size_t y = 0, fetched = 0; y < h; y += ROWS) {
                    for (size_t end = MIN(depth, (y + ROWS) * depth / h);
                         q.across == 1 && fetched < end; fetched++)
                        prefetch(q.data + (k + fetched) * q.down + x, 4 * PANEL + 32, 4 * PANEL);
                    add_piece(rough, scratch + y * DEPTH, piece, depth, MIN(h - y, ROWS),
                              MIN(w - x, PANEL), out + y * w + x, w);
                }
            }
            continue;
        }
        for (size_t x = 0; x < w; x += PANEL)
            copy_piece(q, k, x, depth, MIN(w - x, PANEL), depth, PANEL, PANEL, rough,
                       scratch + x * DEPTH);
        for (size_t y = 0; y < h; y += ROWS) {
            copy_piece(p, y, k, MIN(h - y, ROWS), depth, ROWS, depth, DEPTH, rough, piece);
            for (size_t r = 0; p.across == 1 && r < ROWS; r++)
                prefetch(p.data + k, 4 * (y + ROWS + r) * p.down, 4 * DEPTH + 64);
            for (size_t x = 0; x < w; x += PANEL)
                add_piece(rough, piece, scratch + x * DEPTH, depth, MIN(h - y, ROWS),
                          MIN(w - x, PANEL), out + y * w + x, w);
        }
    }
}

/* matmul(p, whether p is stored transposed, q, whether q is, inner size, rough, out, scratch)
 * The lesser of the rows and columns of `out` is at most SHORT. */
KERNEL(matmul) {
    const size_t inner = a[4].i;
    REQUIRE(a[0].item == 4 && a[2].item == 4 && a[6].item == 4 && inner);
    const size_t h = a[0].n / inner, w = a[2].n / inner;
    REQUIRE(MIN(h, w) <= SHORT && a[6].n == h * w && bytes_of(a[7]) >= 4 * SHORT * DEPTH + 64);
    const matrix p = {a[0].data, a[1].i && inner > 1 ? 1 : inner, a[1].i && inner > 1 ? h : 1};
    const matrix q = {a[2].data, a[3].i && w > 1 ? 1 : w, a[3].i && w > 1 ? inner : 1};
    uint32_t *scratch = (void *)((uint8_t *)a[7].data + (0 - (uintptr_t)a[7].data) % 64);
    memset(a[6].data, 0, bytes_of(a[6]));
    if (a[5].i) {
        multiply(p, q, h, inner, w, true, a[6].data, scratch);
    } else {
        multiply(p, q, h, inner, w, false, a[6].data, scratch);
    }
    return 0;
}
