/* Directions as integer factors, with each direction's gain in its weight.
 *
 * Each factor is a unit vector times the direction's strength, in steps, so that a rounding error
 * costs the same whichever direction it is in.
 */
#include "stream_table.h"

enum { MOST = GW_MATMUL_SHORT_SIDE };
/* Codes stay within the first, so that weights are large enough to be precise and their products
 * fit. A weight needs no more than the last to be precise, and a smaller one takes fewer bits. */
enum { WIDEST_CODE = 1500, WIDEST_PRODUCT = 24000, AMPLE_WEIGHT = 48 };
/* A factor's classes are as many as a matrix's, for far fewer codes. */
enum { CONTEXTS_FROM = 2 * GW_CONTEXTS_FROM };

/* Gives the gain that brings the codes nearest to the scaled values, or 0 if all are zeros. */
static double round_row(const float *restrict x, size_t n, float multiplier, float offset,
                        uint16_t *restrict out) {
    _Alignas(64) float crossed[LANES] = {0}, squares[LANES] = {0};
#define ROUND_ONE(i)                                                                               \
    {                                                                                              \
        float t = fabsf(x[i]) * multiplier;                                                        \
        t = t < 32000 ? t : 32000;                                                                 \
        int32_t code = (int32_t)(t + offset);                                                      \
        crossed[lane] += (float)code * t;                                                          \
        squares[lane] += (float)code * (float)code;                                                \
        out[i] = (uint16_t)MAX(2 * code - (x[i] < 0), 0);                                          \
    }
    size_t from = 0;
    for (; from + LANES <= n; from += LANES) EACH_LANE ROUND_ONE(from + lane);
    for (size_t lane = 0; from + lane < n; lane++) ROUND_ONE(from + lane);
    return (double)lane_total(crossed) / MAX(lane_total(squares), 1);
}

/* One side of the directions. */
typedef struct {
    const float *values;
    size_t length;
    uint16_t *codes;
    double multipliers[MOST];
} factor;

/* Gives the block's scale. A direction that comes to nothing gets a weight of 0. */
static double round_both(factor *left, factor *right, const float *strengths, size_t rank,
                         double step, float offset, uint16_t *weights) {
    /* What one unit of (left code * right code) is worth, which the weight rounds. */
    double worths[MOST], widest[MOST], sum_bound = 0, scale = 0, least = INFINITY;
    for (size_t k = 0; k < rank; k++) {
        const float *x = left->values + k * left->length, *y = right->values + k * right->length;
        const double x_top = largest_of(x, left->length), y_top = largest_of(y, right->length);
        const double to_left = MIN(strengths[k] / step, WIDEST_CODE / x_top);
        const double to_right = MIN(strengths[k] / step, WIDEST_CODE / y_top);
        const double gain =
            round_row(x, left->length, (float)to_left, offset, left->codes + k * left->length);
        left->multipliers[k] = to_left, right->multipliers[k] = to_right;
        worths[k] = gain > 0 ? strengths[k] * gain / (to_left * to_right) : 0;
        widest[k] = MAX(floor(x_top * to_left + offset + 1e-3), 1);
        if (!(worths[k] > 0)) continue;
        sum_bound += 2 * strengths[k] * x_top * y_top;
        scale = MAX(scale, worths[k] * widest[k] / WIDEST_PRODUCT), least = MIN(least, worths[k]);
    }
    scale = (float)MAX(MAX(scale, sum_bound / 0x1p31), least / AMPLE_WEIGHT);
    for (size_t k = 0; k < rank; k++) {
        weights[k] = 0;
        if (!(worths[k] > 0 && scale >= 0x1p-126 && scale < INFINITY)) continue;
        const double weight = MAX(floor(worths[k] / scale + 0.5), 1);
        right->multipliers[k] *= worths[k] / (weight * scale);
        const double gain =
            round_row(right->values + k * right->length, right->length,
                      (float)right->multipliers[k], offset, right->codes + k * right->length);
        weights[k] = (uint16_t)within((float)(weight * gain + 0.5), 0, (float)(32767 / widest[k]));
    }
    return scale;
}

/* Moves the codes of the directions that have a weight to `out`, and describes their stream. */
static int64_t add_factor(const factor *f, const uint16_t *weights, size_t rank, uint16_t *out,
                          f32_in fitted, stream_table *streams, f32_out scratch) {
    const size_t length = f->length;
    const bool contexts = rank * length >= CONTEXTS_FROM && rank <= length;
    float *scales = TAKE(scratch, MOST + length);
    if (contexts) {
        REQUIRE(!gw_fit_scales(ARRAY(f32_in, f->values, rank * length), length,
                               ARRAY(f32_out, scales, rank + length), scratch,
                               &(gw_magnitudes){0, 0}));
    }
    size_t kept = 0;
    for (size_t k = 0; k < rank; k++) {
        if (!weights[k]) continue;
        memmove(out + kept * length, f->codes + k * length, length * sizeof *out);
        scales[kept++] = contexts ? scales[k] * (float)f->multipliers[k] : 0;
    }
    const shape s = {kept, length, kept * length};
    gw_context_choice choice = NO_CONTEXTS;
    if (contexts && kept) {
        memmove(scales + kept, scales + rank, length * sizeof *scales);
        REQUIRE(!choose_for(streams, s, scales, 1, fitted, &choice));
    }
    return add_stream(streams, s, choice);
}

size_t gw_round_factors_scratch(size_t longest) { return MOST + 2 * longest; }

int64_t gw_round_factors(u64_in shapes, u64_in found, f32_in directions, f32_in strengths,
                         u64_out ranks, f64_in steps, f32_in fitted, f32_out scales,
                         u16_out weights, u16_out codes, u64_out streams, bytes_out row_classes,
                         bytes_out column_classes, f32_out scratch) {
    const float offset = within(READ_CONSTANTS(fitted).factor_rounding, 0, 1);
    stream_table table = {streams, row_classes, column_classes, 0, {0}};
    factor left, right;
    while (shapes.n) {
        const shape s = TAKE_SHAPE(shapes);
        uint64_t *kept = TAKE(ranks, 1);
        const size_t all = *TAKE(found, 1), rank = *kept;
        REQUIRE(rank <= all && all <= MOST && rank * (s.rows + s.columns) <= codes.n);
        left.values = TAKE(directions, all * s.rows), left.length = s.rows;
        right.values = TAKE(directions, all * s.columns), right.length = s.columns;
        left.codes = codes.data, right.codes = codes.data + rank * s.rows;
        uint16_t own[MOST];
        const float *strength = TAKE(strengths, all);
        const double step = *TAKE(steps, 1);
        const double scale = round_both(&left, &right, strength, rank, step, offset, own);
        size_t count = 0;
        for (size_t k = 0; k < rank; k++)
            if (own[k]) *TAKE(weights, 1) = own[k], count++;
        *kept = count, *TAKE(scales, 1) = count ? (float)scale : 0;
        uint16_t *lefts = TAKE(codes, count * s.rows), *rights = TAKE(codes, count * s.columns);
        REQUIRE(!add_factor(&left, own, rank, lefts, fitted, &table, scratch));
        REQUIRE(!add_factor(&right, own, rank, rights, fitted, &table, scratch));
    }
    return 0;
}

int64_t gw_add_factors(u64_in shapes, u64_in ranks, f32_in scales, u16_in weights, u16_in codes,
                       f32_in onto, f32_out out, u32_out scratch) {
    while (shapes.n) {
        const shape s = TAKE_SHAPE(shapes);
        const size_t rank = *TAKE(ranks, 1);
        REQUIRE(rank <= MOST);
        const float *scale = TAKE(scales, 1), *x = TAKE(onto, s.size);
        float *sum = TAKE(out, s.size);
        if (!rank) {
            if (sum != x) memmove(sum, x, s.size * sizeof *x);
            continue;
        }
        const items_in own = {TAKE(weights, rank), rank, 2};
        const items_in left = {TAKE(codes, rank * s.rows), rank * s.rows, 2};
        const items_in right = {TAKE(codes, rank * s.columns), rank * s.columns, 2};
        REQUIRE(!gw_lowrank_expand(own, left, right, (bytes_in){(const uint8_t *)scale, 4, 1}, 0,
                                   (reals_in){x, s.size, 4}, (reals_out){sum, s.size, 4}, scratch));
    }
    return 0;
}
