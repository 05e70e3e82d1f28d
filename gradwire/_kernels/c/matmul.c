/* Products of float32 matrices, the first of which has few rows.
 *
 * BLAS does this no faster, and with threads that the caller cannot control: beside a training step
 * that kept the cores busy, their spinning made encoding ten times slower. Each sum here runs in
 * ascending order, at every level.
 */
#include "turning.h"

enum { LANES = VECTOR_BYTES / 4, VECTORS = VECTOR_BYTES == 16 ? 4 : 2, PANEL = VECTORS * LANES };
enum { ROWS = VECTOR_BYTES / 8, DEPTH = 128 };

typedef float vector __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));

/* out = p q, or with `adding` out += p q, for `h` rows of a panel. */
INLINE void tile(const float *p, size_t inner, const size_t h, const float *q, size_t depth,
                 bool adding, float *out, size_t stride) {
    vector sums[ROWS][VECTORS];
    UNROLL for (size_t r = 0; r < h; r++) {
        UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] =
            adding ? ((vector *)(out + r * stride))[v] : (vector){0};
    }
    _Pragma("GCC unroll 2") for (size_t k = 0; k < depth; k++) {
        UNROLL for (size_t r = 0; r < h; r++) {
            UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] +=
                p[r * inner + k] * ((const vector *)(q + k * PANEL))[v];
        }
    }
    UNROLL for (size_t r = 0; r < h; r++) {
        UNROLL for (int v = 0; v < VECTORS; v++)((vector *)(out + r * stride))[v] = sums[r][v];
    }
}

INLINE void copy_rows(const float *from, size_t from_stride, size_t h, size_t w, float *to,
                      size_t to_stride) {
    for (size_t y = 0; y < h; y++, from += from_stride, to += to_stride) {
        if (w < PANEL) {
            memcpy(to, from, w * sizeof *to);
        } else {
            UNROLL for (int v = 0; v < VECTORS; v++)((vector *)to)[v] = ((const vector *)from)[v];
        }
    }
}

int64_t gw_matmul(f32_in p, f32_in q, bool q_transposed, size_t inner, f32_out out) {
    REQUIRE(inner);
    const size_t height = p.n / inner, width = q.n / inner;
    REQUIRE(height <= GW_MATMUL_SHORT_SIDE && out.n == height * width);
    _Alignas(64) float piece[DEPTH * PANEL], edge[GW_MATMUL_SHORT_SIDE * PANEL];
    for (size_t x = 0; x < width; x += PANEL) {
        const size_t w = MIN(width - x, PANEL), stride = w < PANEL ? PANEL : width;
        float *sums = w < PANEL ? edge : out.data + x;
        if (w < PANEL) memset(piece, 0, sizeof piece);
        for (size_t k = 0; k < inner; k += DEPTH) {
            const size_t depth = MIN(inner - k, DEPTH);
            if (q_transposed) {
                turn_piece(q.data + x * inner + k, inner, w, depth, piece, PANEL);
            } else {
                copy_rows(q.data + k * width + x, width, depth, w, piece, PANEL);
            }
            size_t y = 0;
            for (; y + ROWS <= height; y += ROWS)
                tile(p.data + y * inner + k, inner, ROWS, piece, depth, k, sums + y * stride,
                     stride);
            for (; y < height; y++)
                tile(p.data + y * inner + k, inner, 1, piece, depth, k, sums + y * stride, stride);
        }
        if (w < PANEL) copy_rows(edge, PANEL, height, w, out.data + x, width);
    }
    return 0;
}
