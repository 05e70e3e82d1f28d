/* Products of float32 matrices, one of whose outer sides is short.
 *
 * BLAS does this no faster, and with threads that the caller cannot control: beside a training step
 * that kept the cores busy, their spinning made encoding ten times slower. Each sum here runs in
 * ascending order, at every level. A `rough` product rounds each run of DEPTH values along the
 * inner side to 13-bit integers, with a scale of its own, and multiplies those.
 */
#include "pairs.h"

enum { LANES = PAIR_LANES, VECTORS = 3, PANEL = VECTORS * LANES };
enum { ROWS = VECTOR_BYTES == 64 ? 8 : 4, DEPTH = GW_MATMUL_RUN, SHORT = GW_MATMUL_SHORT_SIDE };
/* DEPTH products of two such integers fit 31 bits. */
enum { WIDEST = 4095 };

typedef float vector __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));
typedef float loose_float __attribute__((may_alias));

typedef struct {
    const uint32_t *data;
    size_t down, across; /* strides */
} matrix;

/* What a tile fetches for the next piece, a little at each step so that it never waits: the lines
 * at `start` plus each offset, and those `second` bytes further on. */
typedef struct {
    uintptr_t start;
    size_t second, offsets[DEPTH / 2];
} prefetch_plan;

typedef union {
    float value;
    uint32_t bits;
} single;

/* Copies an h by w piece into rows of `stride`, and pads it with zeros to `padded` rows. */
INLINE void copy_piece(matrix m, size_t top, size_t left, size_t h, size_t w, size_t padded,
                       const size_t stride, uint32_t *restrict out) {
    const uint32_t *from = m.data + top * m.down + left * m.across;
    if (h < padded || w < stride) memset(out, 0, padded * stride * sizeof *out);
    for (size_t y = 0; m.across == 1 && y < h; y++) {
        if (w == stride) {
            UNROLL for (size_t v = 0; v < stride / LANES;
                        v++)((pair_vector *)(out + y * stride))[v] =
                ((const pair_vector *)(from + y * m.down))[v];
        } else {
            memcpy(out + y * stride, from + y * m.down, w * sizeof *out);
        }
    }
    for (size_t x = 0; m.across > 1 && x < w; x++) {
        _Pragma("GCC unroll 4") for (size_t y = 0; y < h; y++) out[y * stride + x] =
            from[x * m.across + y];
    }
}

/* From the bits of a run's largest magnitude. A run below 2^-50 counts as zeros, since products of
 * such scales would be subnormal. */
INLINE float multiplier_for(int32_t largest) {
    const single top = {.bits = (uint32_t)MAX(largest, 77 << 23)};
    single multiplier = {.value = WIDEST / top.value};
    multiplier.bits &= 0u - (largest >= 77 << 23);
    return multiplier.value;
}

INLINE uint32_t scale_for(int32_t largest) {
    const single top = {.bits = (uint32_t)MAX(largest, 77 << 23)};
    return (single){.value = top.value * (1.0f / WIDEST)}.bits;
}

/* The nearest integer, in the low 16 bits. Adding the constant pushes the fraction out. */
INLINE uint32_t rounded(uint32_t bits, float multiplier) {
    return (single){.value = (single){.bits = bits}.value * multiplier + 0x1.8p23f}.bits;
}

/* ROWS rows of DEPTH values. If `rough`, each row becomes its pairs and then its scale. */
INLINE void take_left(matrix m, size_t top, size_t k, size_t h, size_t depth, bool rough,
                      uint32_t *restrict out) {
    _Alignas(64) uint32_t copy[ROWS * DEPTH];
    const bool direct = rough && m.across == 1 && h == ROWS && depth == DEPTH;
    if (!direct) copy_piece(m, top, k, h, depth, ROWS, DEPTH, rough ? copy : out);
    if (!rough) return;
    const uint32_t *rows = direct ? m.data + top * m.down + k : copy;
    const size_t stride = direct ? m.down : DEPTH;
    /* Separate loops, so that no row waits for the division of the one before. */
    int32_t largest[ROWS];
    float multipliers[ROWS];
    for (size_t y = 0; y < ROWS; y++) {
        int32_t most = 0;
        for (size_t x = 0; x < DEPTH; x++)
            most = MAX(most, (int32_t)(rows[y * stride + x] & 0x7FFFFFFF));
        largest[y] = most;
    }
    for (size_t y = 0; y < ROWS; y++) multipliers[y] = multiplier_for(largest[y]);
    for (size_t y = 0; y < ROWS; y++, rows += stride, out += DEPTH) {
        const float multiplier = multipliers[y];
        for (size_t x = 0; x < DEPTH; x++) store(2, out, x, rounded(rows[x], multiplier));
        out[DEPTH / 2] = scale_for(largest[y]);
    }
}

/* `depth` rows of PANEL values. If `rough`, they become rows of pairs, with scales in the last. */
INLINE void take_right(matrix m, size_t k, size_t left, size_t depth, size_t w, bool rough,
                       uint32_t *restrict out) {
    copy_piece(m, k, left, depth, w, depth + depth % 2, PANEL, out);
    if (!rough) return;
    _Alignas(64) int32_t largest[PANEL] = {0};
    _Alignas(64) float multipliers[PANEL];
    for (size_t y = 0; y < depth; y++)
        for (size_t x = 0; x < PANEL; x++)
            largest[x] = MAX(largest[x], (int32_t)(out[y * PANEL + x] & 0x7FFFFFFF));
    for (size_t x = 0; x < PANEL; x++) multipliers[x] = multiplier_for(largest[x]);
    for (size_t y = 0; y < depth; y += 2) {
        NO_OVERLAP for (size_t x = 0; x < PANEL; x++) out[y / 2 * PANEL + x] =
            pair(rounded(out[y * PANEL + x], multipliers[x]),
                 rounded(out[(y + 1) * PANEL + x], multipliers[x]));
    }
    for (size_t x = 0; x < PANEL; x++) out[(DEPTH - 1) * PANEL + x] = scale_for(largest[x]);
}

/* out += p q, for ROWS rows and `vectors` vectors. */
INLINE void tile(const int vectors, const loose_float *p, const loose_float *q, size_t depth,
                 float *out, size_t stride) {
    vector sums[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = ((vector *)(out + r * stride))[v];
    }
    for (size_t k = 0; k < depth; k++) {
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int v = 0; v < vectors; v++) sums[r][v] +=
                p[r * DEPTH + k] * ((const vector *)(q + k * PANEL))[v];
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < vectors; v++)((vector *)(out + r * stride))[v] = sums[r][v];
    }
}

INLINE void rough_tile(const int vectors, const uint32_t *p, const uint32_t *q, size_t depth,
                       float *out, size_t stride, const prefetch_plan *next) {
    pair_vector sums[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = (pair_vector){0};
    }
    for (size_t k = 0; 2 * k < depth; k++) {
        /* Narrower vectors are slow enough for the hardware to fetch in time. */
        if (VECTOR_BYTES > 16) {
            prefetch((const void *)next->start, next->offsets[k], 1);
            prefetch((const void *)(next->start + next->second), next->offsets[k], 1);
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int v = 0; v < vectors; v++) sums[r][v] =
                add_pairs(sums[r][v], p[r * DEPTH + k], ((const pair_vector *)(q + k * PANEL))[v]);
        }
    }
    const vector *scales = (const vector *)(q + (DEPTH - 1) * PANEL);
    UNROLL for (int r = 0; r < ROWS; r++) {
        const single scale = {.bits = p[r * DEPTH + DEPTH / 2]};
        UNROLL for (int v = 0; v < vectors; v++)((vector *)(out + r * stride))[v] +=
            __builtin_convertvector((signed_vector)sums[r][v], vector) * (scale.value * scales[v]);
    }
}

INLINE void add_piece(bool rough, const uint32_t *p, const uint32_t *q, size_t depth, size_t h,
                      size_t w, float *out, size_t stride, const prefetch_plan *next) {
    float edge[ROWS][PANEL];
    const bool ragged = h < ROWS || w % LANES;
    if (ragged) memset(edge, 0, sizeof edge);
    for (size_t y = 0; ragged && y < h; y++) memcpy(edge[y], out + y * stride, w * sizeof *out);
    float *sums = ragged ? *edge : out;
    UNROLL for (int vectors = 1; vectors <= VECTORS; vectors++) {
        if ((w + LANES - 1) / LANES != (size_t)vectors) continue;
        if (rough) {
            rough_tile(vectors, p, q, depth, sums, ragged ? PANEL : stride, next);
        } else {
            tile(vectors, (const void *)p, (const void *)q, depth, sums, ragged ? PANEL : stride);
        }
    }
    for (size_t y = 0; ragged && y < h; y++) memcpy(out + y * stride, edge[y], w * sizeof *out);
}

INLINE void multiply(matrix p, matrix q, size_t h, size_t inner, size_t w, bool rough, float *out,
                     uint32_t *scratch) {
    /* The short operand is copied whole, and the long one a piece at a time as it streams past. */
    _Alignas(64) uint32_t piece[DEPTH * PANEL];
    prefetch_plan next = {.second = h <= w ? 4 * q.down : 64};
    for (size_t k = 0; k < DEPTH / 2; k++)
        next.offsets[k] = h <= w ? 8 * k * q.down : 4 * (k % ROWS) * p.down + 64 * (k / ROWS % 8);
    for (size_t k = 0; k < inner; k += DEPTH) {
        const size_t depth = MIN(inner - k, DEPTH);
        if (h <= w) {
            for (size_t y = 0; y < h; y += ROWS)
                take_left(p, y, k, MIN(h - y, ROWS), depth, rough, scratch + y * DEPTH);
            for (size_t x = 0; x < w; x += PANEL) {
                take_right(q, k, x, depth, MIN(w - x, PANEL), rough, piece);
                for (size_t y = 0; y < h; y += ROWS) {
                    next.start =
                        (uintptr_t)q.data + 4 * (k * q.down + x + PANEL) + 64 * (y / ROWS % 4);
                    add_piece(rough, scratch + y * DEPTH, piece, depth, MIN(h - y, ROWS),
                              MIN(w - x, PANEL), out + y * w + x, w, &next);
                }
            }
            continue;
        }
        for (size_t x = 0; x < w; x += PANEL)
            take_right(q, k, x, depth, MIN(w - x, PANEL), rough, scratch + x * DEPTH);
        for (size_t y = 0; y < h; y += ROWS) {
            take_left(p, y, k, MIN(h - y, ROWS), depth, rough, piece);
            next.start = (uintptr_t)p.data + 4 * ((y + 2 * ROWS) * p.down + k);
            for (size_t x = 0; x < w; x += PANEL)
                add_piece(rough, piece, scratch + x * DEPTH, depth, MIN(h - y, ROWS),
                          MIN(w - x, PANEL), out + y * w + x, w, &next);
        }
    }
}

/* A run of the short operand, which starts at a cache line. */
size_t gw_matmul_scratch(void) { return sizeof(float) * SHORT * DEPTH + 64; }

int64_t gw_matmul(f32_in p, bool p_transposed, f32_in q, bool q_transposed, size_t inner,
                  bool rough, f32_out out, bytes_out scratch) {
    REQUIRE(inner && scratch.n >= gw_matmul_scratch());
    const size_t h = p.n / inner, w = q.n / inner;
    REQUIRE(MIN(h, w) <= SHORT && out.n == h * w);
    matrix left = {(const uint32_t *)p.data, inner, 1}, right = {(const uint32_t *)q.data, w, 1};
    if (p_transposed && inner > 1) left.down = 1, left.across = h;
    if (q_transposed && w > 1) right.down = 1, right.across = inner;
    uint32_t *aligned = (void *)(scratch.data + (0 - (uintptr_t)scratch.data) % 64);
    memset(out.data, 0, bytes_of(out));
    if (rough) {
        multiply(left, right, h, inner, w, true, out.data, aligned);
    } else {
        multiply(left, right, h, inner, w, false, out.data, aligned);
    }
    return 0;
}
