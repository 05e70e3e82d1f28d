/* Both products of a subspace iteration, in 16-bit integers and one pass over memory.
 *
 * The matrix is taken in bands of RUN long-side places, and each band in square tiles. A tile is
 * rounded once, into pairs along its rows and pairs down its columns. One kind serves the first
 * product at once. The other stays in the cache until the band's share of that product is known.
 * Vectors lie along the rank, and every float sum is of whole runs, in order, at every level.
 */
#include "matrices.h"
#include "pairs.h"
#include "turning.h"

enum { RUN = GW_POWER_RUN, PAIRS = RUN / 2 };
/* Sides are padded with zeros to whole groups. Pairs down columns lie a group after a group,
 * with a gap that keeps them from sharing sets of the cache. */
enum { GROUP = 16, GROUP_CELLS = GROUP * (PAIRS + 1), TILE = RUN / GROUP * GROUP_CELLS };
/* The lines and vectors whose sums stay in registers. */
#if defined(__aarch64__)
enum { LINES = 4, VECTORS = 4 };
#else
enum { LINES = VECTOR_BYTES / 8, VECTORS = VECTOR_BYTES == 16 ? 4 : 2 };
#endif
enum { PANEL = VECTORS * PAIR_LANES };
/* The norm of a factor's run. Times that of the matrix's it fits 31 bits, and so does any sum. */
enum { FACTOR_NORM = 32700 };

typedef float vector __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));
typedef uint32_t cell __attribute__((may_alias));

/* A run of places of each direction, as pairs down columns, and what a unit of each is worth. */
typedef struct {
    cell *pairs;
    float *scales;
} factor;

/* Rows of the next tile, which are asked for one in each `period` steps so that none waits. */
typedef struct {
    uintptr_t row;
    size_t stride, left, period, wait;
} prefetcher;

INLINE size_t padded(size_t n) { return (n + GROUP - 1) / GROUP * GROUP; }
INLINE size_t column_at(size_t x) { return x / GROUP * GROUP_CELLS + x % GROUP; }

/* The nearest integer, in the low 16 bits. Adding the constant pushes the fraction out. */
INLINE uint32_t rounded(float x) { return (uint32_t)bits_of(x + 0x1.8p23f); }

NOT_INLINE void round_tile(const float *from, size_t stride, size_t h, size_t w, float multiplier,
                           float *restrict spare, cell *restrict along, cell *restrict down) {
    if (h % GROUP || w % GROUP) {
        memset(spare, 0, padded(h) * padded(w) * sizeof *spare);
        for (size_t y = 0; y < h; y++)
            memcpy(spare + y * padded(w), from + y * stride, w * sizeof *spare);
        from = spare, h = padded(h), stride = w = padded(w);
    }
    for (size_t y = 0; y < h; y += 2, from += 2 * stride, along += RUN, down += GROUP) {
        for (size_t x = 0; x < w; x += GROUP) {
            NO_OVERLAP EACH_LANE {
                const uint32_t first = rounded(from[x + lane] * multiplier);
                const uint32_t second = rounded(from[stride + x + lane] * multiplier);
                store(2, along, x + lane, first), store(2, along, RUN + x + lane, second);
                down[column_at(x) + lane] = pair(first, second);
            }
        }
    }
}

/* From `count` rows of `width`, both whole groups. */
NOT_INLINE void round_factor(const float *restrict from, size_t count, size_t width, factor out) {
    for (size_t x = 0; x < width; x += GROUP) {
        _Alignas(64) float squares[GROUP] = {0}, multipliers[GROUP];
        for (size_t y = 0; y < count; y++)
            EACH_LANE squares[lane] += from[y * width + x + lane] * from[y * width + x + lane];
        EACH_LANE {
            /* A fainter run comes to zeros, which keeps products of scales normal. */
            const float norm = sqrtf(squares[lane] + 0x1p-70f);
            multipliers[lane] = FACTOR_NORM / norm;
            out.scales[x + lane] = norm * (1.0f / FACTOR_NORM);
        }
        for (size_t y = 0; y < count; y += 2) {
            NO_OVERLAP EACH_LANE out.pairs[column_at(x) + y / 2 * GROUP + lane] =
                pair(rounded(from[y * width + x + lane] * multipliers[lane]),
                     rounded(from[(y + 1) * width + x + lane] * multipliers[lane]));
        }
    }
}

INLINE void prefetch_step(prefetcher *next) {
    if (!next->left || next->wait--) return;
    prefetch((const void *)next->row, 0, RUN * sizeof(float) + 1);
    next->row += next->stride, next->left--, next->wait = next->period - 1;
}

/* Adds to LINES rows of `out`, for `vectors` vectors of directions. */
INLINE void add_sums(const bool along, const int vectors, const cell *lines, const float *units,
                     factor f, size_t depth, float *out, size_t width, prefetcher *next) {
    pair_vector sums[LINES][VECTORS];
    UNROLL for (int r = 0; r < LINES; r++) {
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = (pair_vector){0};
    }
    for (size_t done = 0; done < depth; done += GROUP) {
        prefetch_step(next);
        UNROLL for (int k = 0; k < GROUP / 2; k++) {
            UNROLL for (int r = 0; r < LINES; r++) {
                UNROLL for (int v = 0; v < vectors; v++) sums[r][v] =
                    add_pairs(sums[r][v], lines[along ? r * PAIRS : r],
                              *(const pair_vector *)(f.pairs + column_at(v * PAIR_LANES)));
            }
            lines += along ? 1 : GROUP, f.pairs += GROUP;
        }
    }
    UNROLL for (int v = 0; v < vectors; v++) {
        const vector scales = ((const vector *)f.scales)[v];
        UNROLL for (int r = 0; r < LINES; r++)((vector *)(out + r * width))[v] +=
            __builtin_convertvector((signed_vector)sums[r][v], vector) *
            (scales * (units ? units[r] : 1.0f / GW_POWER_NORM));
    }
}

/* Adds to a row of `out` for each of `count` lines its products with the directions. The lines
 * are the matrix's, unless they have `units` of their own. */
INLINE void multiply(const bool along, const cell *lines, const float *units, size_t count,
                     size_t depth, factor f, size_t rank, float *out, prefetcher next) {
    const size_t width = padded(rank), panels = (rank + PANEL - 1) / PANEL;
    next.period = MAX(panels * (count / LINES) * (depth / GROUP) / RUN, 1);
    for (size_t x = 0; x < rank; x += PANEL) {
        const factor panel = {f.pairs + column_at(x), f.scales + x};
        UNROLL for (int vectors = 1; vectors <= VECTORS; vectors++) {
            if ((MIN(rank - x, PANEL) + PAIR_LANES - 1) / PAIR_LANES != (size_t)vectors) continue;
            for (size_t y = 0; y < count; y += LINES)
                add_sums(along, vectors, lines + (along ? y * PAIRS : column_at(y)),
                         units ? units + y : NULL, panel, depth, out + y * width + x, width, &next);
        }
    }
}

NOT_INLINE void multiply_tile(bool along, const cell *lines, size_t count, size_t depth, factor f,
                              size_t rank, float *out, prefetcher next) {
    if (along) {
        multiply(true, lines, NULL, count, depth, f, rank, out, next);
    } else {
        multiply(false, lines, NULL, count, depth, f, rank, out, next);
    }
}

INLINE float *claim(float **scratch, size_t count) { return (*scratch += count) - count; }

/* In `runs` factors' room, the one for the run that begins at place `from`. */
INLINE factor factor_at(float *room, size_t from, size_t width) {
    float *own = room + from / RUN * (PAIRS + 2) * width;
    return (factor){(cell *)own, own + (PAIRS + 1) * width};
}

size_t gw_power_step_scratch(size_t height, size_t rank) {
    const size_t runs = (height + RUN - 1) / RUN, width = padded(rank);
    return (runs + 3) * TILE + ((runs + 1) * (PAIRS + 2) + padded(height) + RUN + width) * width +
           GROUP;
}

int64_t gw_power_step(f32_in values, size_t columns, bool turned, double multiplier, f32_in start,
                      f32_out longs, f32_out back, f32_out gram, f32_out scratch) {
    REQUIRE(columns && values.n >= columns);
    const size_t rows = values.n / columns;
    const size_t height = turned ? columns : rows, length = turned ? rows : columns;
    const size_t rank = start.n / height, width = padded(rank), runs = (height + RUN - 1) / RUN;
    REQUIRE(rank <= GW_MATMUL_SHORT_SIDE && scratch.n >= gw_power_step_scratch(height, rank));
    REQUIRE(longs.n == rank * length && back.n == rank * height && gram.n == rank * rank);
    float *room = scratch.data + (0 - (uintptr_t)scratch.data) % 64 / 4;
    cell *kept = (cell *)claim(&room, runs * TILE), *passing = (cell *)claim(&room, TILE);
    float *starts = claim(&room, runs * (PAIRS + 2) * width);
    const factor found = factor_at(claim(&room, (PAIRS + 2) * width), 0, width);
    float *band = claim(&room, RUN * width), *backs = claim(&room, padded(height) * width);
    float *grams = claim(&room, width * width), *spare = claim(&room, RUN * RUN);
    memset(backs, 0, (padded(height) + width) * width * sizeof *backs);
    for (size_t i = 0; i < height; i += RUN) {
        memset(band, 0, RUN * width * sizeof *band);
        turn_piece(start.data + i, height, rank, MIN(height - i, RUN), band, width);
        round_factor(band, padded(MIN(height - i, RUN)), width, factor_at(starts, i, width));
    }
    const size_t short_stride = turned ? 1 : columns, long_stride = turned ? columns : 1;
    for (size_t j = 0; j < length; j += RUN) {
        const size_t w = MIN(length - j, RUN);
        memset(band, 0, padded(w) * width * sizeof *band);
        for (size_t i = 0; i < height; i += RUN) {
            const size_t h = MIN(height - i, RUN);
            const size_t ahead = i + RUN < height ? (i + RUN) * short_stride + j * long_stride
                                                  : (j + RUN) * long_stride;
            const prefetcher next = {(uintptr_t)values.data + ahead * sizeof(float),
                                     columns * sizeof(float), RUN, 0, 0};
            cell *own = kept + (turned ? column_at(i) : i * PAIRS);
            round_tile(values.data + i * short_stride + j * long_stride, columns, turned ? w : h,
                       turned ? h : w, (float)multiplier, spare, turned ? passing : own,
                       turned ? own : passing);
            multiply_tile(turned, passing, padded(w), padded(h), factor_at(starts, i, width), rank,
                          band, next);
        }
        for (size_t y = 0; y < w; y++)
            memcpy(longs.data + (j + y) * rank, band + y * width, rank * sizeof *band);
        round_factor(band, padded(w), width, found);
        multiply(false, found.pairs, found.scales, width, padded(w), found, rank, grams,
                 (prefetcher){0});
        multiply_tile(!turned, kept, padded(height), padded(w), found, rank, backs,
                      (prefetcher){0});
    }
    turn_piece(backs, width, height, rank, back.data, height);
    turn_piece(grams, width, rank, rank, gram.data, rank);
    return 0;
}
