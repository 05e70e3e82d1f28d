/* What rounding costs at every step, from a histogram of a sample's magnitudes.
 *
 * Nothing is assumed of the values' shape: zeros, outliers and mixed scales all show in the counts.
 * Each class of scale has a histogram of its own, as it would have an entropy table.
 */
#ifndef GW_HISTOGRAM_CURVE_H
#define GW_HISTOGRAM_CURVE_H

#include "matrices.h"

enum { POINTS = GW_POINTS };
/* Two bins to a half octave. The lowest takes all that is smaller, and zeros. */
enum { POINT_BIN = 8, BINS = POINT_BIN + 2 * GW_UNIT_POINT, PADDED_BINS = BINS + 24 };
/* Classes are an octave wide. */
enum { CLASSES = 24 };
enum { SAMPLE_VALUES = 1 << 14, SAMPLE_SIDE = 1 << 11 };

/* Some lines of a side, and how many each stands for. */
typedef struct {
    size_t all, count;
    uint32_t places[SAMPLE_SIDE];
    float weights[SAMPLE_SIDE];
} lines;

typedef struct {
    const float *values;
    const lines *rows, *columns;
    float zeros; /* beside the matrix's own values */
} sample;

/* The quantizer, as rounding.h describes it. `share` is its step over the nominal one. */
typedef struct {
    float share, price, cap, dead_zone;
    bool trellis;
} quantizer;

/* Errors are in squares of `unit`, which also takes the place of the matrix's in the steps. */
typedef struct {
    float bits[POINTS], errors[POINTS], nonzeros[POINTS];
    float unit, energy;
    float flatness; /* the typical variance over the mean one */
} curve;

typedef struct {
    float counts[CLASSES][BINS];
    float scales[2 * SAMPLE_SIDE], scratch[SAMPLE_VALUES + SAMPLE_SIDE];
    int32_t cells[SAMPLE_SIDE];
} histograms;

/* A curve being summed over classes. `squares` sums bits times bits a value. */
typedef struct {
    float bits[POINTS], errors[POINTS], nonzeros[POINTS], squares[POINTS], busy[POINTS];
} sums;

INLINE float squared_step(int point) { return float_of((127 + point - GW_UNIT_POINT) << 23); }

INLINE float between(const float *table, float place) {
    const int low = (int)place;
    return table[low] + (table[low + 1] - table[low]) * (place - (float)low);
}

/* Adds one class to the curve. Its scale is its mean magnitude. */
static void add_class(const float *counts, float zeros, quantizer q, float cell_error, sums *out) {
    /* From each bin up: the count, and the bits to tell half octaves and places within them apart.
     * Below it: the energy. */
    float above[PADDED_BINS] = {0}, tail[PADDED_BINS] = {0}, below[PADDED_BINS], magnitudes = 0;
    int top = BINS;
    while (top && !counts[top - 1]) top--;
    if (!top) return;
    for (int b = top - 1; b >= 0; b--) above[b] = above[b + 1] + counts[b];
    for (int b = 1; b < top; b += 2) {
        const float count = above[b] - above[b + 2];
        tail[b] = count_bits(count) + count * 0.25f * (float)b;
    }
    for (int b = (top | 1) - 2; b > 0; b -= 2) tail[b] += tail[b + 2];
    below[0] = 0;
    for (int b = 0; b + 1 < PADDED_BINS; b++) {
        const float square = squared_step((b - POINT_BIN) >> 1) * (b % 2 ? 1.73f : 1.23f);
        const float count = b && b < top ? counts[b] : 0;
        below[b + 1] = below[b] + count * square, magnitudes += count * sqrtf(square);
    }
    const float all = above[0] + zeros, scale = MAX(magnitudes / above[0], 0x1p-40f);
    /* Where levels 1 and 2 begin, in bins. This part vectorizes. */
    float firsts[POINTS], seconds[POINTS], n0[POINTS], n1[POINTS], n2[POINTS], rest[POINTS];
    /* Where the cap on z decides, the first level begins about here. */
    const float capped = 0.6f + 0.38f * q.cap;
    for (int k = 0; k < POINTS; k++) {
        const float z = q.price * q.share * sqrtf(squared_step(k)) / scale, weight = 1 + z * z;
        const float first = MAX(MIN(0.5f * weight, capped), q.dead_zone);
        const float second = MAX(MIN(1.5f * weight, 1.75f), first + 0.5f);
        const float at = (float)(POINT_BIN + 2 * k);
        firsts[k] = within(at + 4 * log2_of(first * q.share), 1, PADDED_BINS - 2);
        seconds[k] = within(at + MIN(4 * log2_of(second * q.share), 5), 1, PADDED_BINS - 2);
    }
    int last = 0;
    for (; last < POINTS && firsts[last] < (float)top; last++) {
        const int third = POINT_BIN + 2 * last + 5;
        const float one_up = between(above, firsts[last]), two_up = between(above, seconds[last]);
        n0[last] = all - one_up, n1[last] = one_up - two_up, n2[last] = two_up - above[third];
        /* The first half octave from level 3 on is one step wide. */
        rest[last] = tail[third] - above[third] * 0.25f * (float)third + one_up;
        out->errors[last] += between(below, firsts[last]);
    }
    for (int k = 0; k < last; k++) {
        const float nonzeros = all - n0[k];
        /* For few nonzeros, the logarithms of the two large counts would cancel. */
        const float share = nonzeros / all,
                    zero_bits = share < 0.01f ? 1.4427f * nonzeros : -n0[k] * log2_of(1 - share);
        const float bits = MAX(zero_bits + nonzeros * log2_of(all) + count_bits(MAX(n1[k], 0)) +
                                   count_bits(MAX(n2[k], 0)) + rest[k],
                               0);
        out->bits[k] += bits, out->nonzeros[k] += nonzeros;
        out->errors[k] += nonzeros * squared_step(k) * q.share * q.share * cell_error;
        out->squares[k] += bits * bits / all, out->busy[k] += MIN(bits, above[0]);
    }
    for (int k = last; k < POINTS; k++) out->errors[k] += below[PADDED_BINS - 1];
}

/* Gives the bits that a side's classes would take, or 0 if they could not pay even where every
 * value costs bits. */
static float class_bits_of(const float *scales, const lines *side, const lines *other,
                           const constants *c) {
    const int32_t highest = log_scale_of(largest_of(scales, side->count));
    if (side->all * other->all < GW_CONTEXTS_FROM) return 0;
    float counts[2 * CLASSES] = {0}, all = 0, mean = 0, square = 0, bits = 0;
    for (size_t i = 0; i < side->count; i++)
        counts[MIN((uint32_t)(highest - log_scale_of(scales[i])), 2u * CLASSES - 1)] +=
            side->weights[i];
    for (int k = 0; k < 2 * CLASSES; k++) {
        all += counts[k], bits += count_bits(counts[k]);
        mean += counts[k] * (float)k, square += counts[k] * (float)(k * k);
    }
    bits = bits - count_bits(all) + all * c->class_bits;
    /* A scale fitted to a few values varies by about this much by chance. */
    const float variance = square / all - mean * mean / (all * all) - 5 / (float)other->count;
    return all * (float)other->all * c->context_gain * MIN(variance, 12) > bits ? bits : 0;
}

/* One side of a sample, for counting. */
typedef struct {
    const lines *lines;
    const float *scales;
    bool has_classes;
} counted_side;

/* Gives how many classes there may be. A value has less say in its line's true scale than in the
 * sample's, so that much of it is left out: else outliers would seem to foretell themselves. */
static int count_sample(const float *values, counted_side rows, counted_side columns, float unit,
                        histograms *h) {
    const int classes = rows.has_classes || columns.has_classes ? CLASSES : 1;
    memset(h->counts, 0, (size_t)classes * sizeof *h->counts);
    /* The longer side goes inside, whichever way the sample lies. */
    const bool turned = rows.lines->count > columns.lines->count;
    const counted_side outer = turned ? columns : rows, inner = turned ? rows : columns;
    const size_t height = outer.lines->count, n = inner.lines->count;
    if (turned) transpose(values, (shape){n, height, 0}, h->scratch);
    const float inverse = 1 / unit;
    const float outer_say = 1 / (float)n - 1 / (float)inner.lines->all;
    const float inner_say = 1 / (float)height - 1 / (float)outer.lines->all;
    const float outer_top = largest_of(outer.scales, height),
                inner_top = largest_of(inner.scales, n);
    const float tops[2] = {1 / MAX(outer_top, 0x1p-100f), 1 / MAX(inner_top, 0x1p-100f)};
    for (size_t y = 0; y < height; y++) {
        const float *restrict row = (turned ? h->scratch : values) + y * n, *restrict scales =
                                                                                inner.scales;
        int32_t *restrict cells = h->cells;
        for (size_t x = 0; x < n; x++) {
            const float t = row[x] * inverse;
            cells[x] = MIN(MAX((bits_of(t * t) >> 22) - (2 * 127 - BINS), 0), BINS - 1);
        }
        const float own = outer.scales[y], share = outer.has_classes ? own * tops[0] : 1;
        const float says[2] = {outer.has_classes ? outer_say : 0,
                               inner.has_classes ? inner_say : 0};
        for (size_t x = 0; classes > 1 && x < n; x++) {
            const float ratio = fabsf(row[x]) / MAX(own * scales[x], 0x1p-100f);
            const float first = 1 - says[0] * (ratio - 1), second = 1 - says[1] * (ratio - 1);
            const float other = inner.has_classes ? scales[x] * tops[1] : 1;
            const float scale = share * other * MAX(first, 0.05f) * MAX(second, 0.05f);
            cells[x] += MIN(MAX(127 - (bits_of(scale) >> 23), 0), CLASSES - 1) * BINS;
        }
        const float weight = outer.lines->weights[y], *weights = inner.lines->weights;
        for (size_t x = 0; x < n; x++) (*h->counts)[cells[x]] += weight * weights[x];
    }
    return classes;
}

static void measure_curve(sample s, quantizer q, const constants *c, histograms *h, curve *out) {
    /* About what a table takes, in bits. */
    enum { TABLE_BITS = 100 };
    const size_t height = s.rows->count, width = s.columns->count;
    gw_magnitudes found;
    gw_fit_scales(ARRAY(f32_in, s.values, height * width), width,
                  ARRAY(f32_out, h->scales, height + width),
                  ARRAY(f32_out, h->scratch, SAMPLE_VALUES + SAMPLE_SIDE), &found);
    const float row_bits = class_bits_of(h->scales, s.rows, s.columns, c);
    const float column_bits = class_bits_of(h->scales + height, s.columns, s.rows, c);
    const float class_bits = row_bits + column_bits;
    out->unit = unit_above((float)found.largest);
    const int classes =
        count_sample(s.values, (counted_side){s.rows, h->scales, row_bits},
                     (counted_side){s.columns, h->scales + height, column_bits}, out->unit, h);
    sums apart = {0}, pooled = {0};
    float all = 0, logs = 0, energy = 0, tables = 0, pool[BINS] = {0};
    for (int k = 0; k < classes; k++) {
        const float count = total_of(h->counts[k], BINS);
        if (!count) continue;
        const float before = apart.errors[POINTS - 1];
        if (classes > 1) add_class(h->counts[k], 0, q, c->cell_error, &apart);
        for (int b = 0; b < BINS; b++) pool[b] += h->counts[k][b];
        all += count, tables++;
        logs += count * log2_of(MAX(apart.errors[POINTS - 1] - before, 1e-30f) / count);
    }
    add_class(pool, s.zeros, q, c->cell_error, &pooled);
    out->energy = energy = pooled.errors[POINTS - 1];
    const float typical = (logs / all - log2_of(energy / all)) * (1 << 23);
    out->flatness =
        classes > 1 ? float_of(bits_of(1) + (int32_t)within(typical, -0x1.1p25f, 0)) : 1;
    const float lines_in_use = (float)(s.rows->all + s.columns->all);
    for (int k = 0; k < POINTS; k++) {
        /* Lines that cost no bits share a class, which makes the classes cheaper. */
        const float sides = class_bits * within(apart.nonzeros[k] / (2 * lines_in_use), 0.3f, 1) +
                            tables * TABLE_BITS;
        const float price = c->slope * squared_step(k);
        const bool with_classes = classes > 1 && !s.zeros &&
                                  apart.errors[k] + price * (apart.bits[k] + sides) <
                                      pooled.errors[k] + price * pooled.bits[k];
        const sums *chosen = with_classes ? &apart : &pooled;
        const float rate = chosen->squares[k] / MAX(chosen->bits[k], 1e-9f);
        /* The trellis moves the point for each busy value, in a way that depends on its rate. */
        const float used =
            q.trellis && !s.zeros ? within(4 * (rate - c->trellis_from_bits), 0, 1) : 0;
        const float high = within((rate - 0.5f) / 2, 0, 1), busy = used * chosen->busy[k];
        const float more_bits = c->low_rate_bits + (c->high_rate_bits - c->low_rate_bits) * high;
        const float more_error =
            c->low_rate_error + (c->high_rate_error - c->low_rate_error) * high;
        out->bits[k] = chosen->bits[k] + (with_classes ? sides : 0) + busy * more_bits;
        out->errors[k] = within(chosen->errors[k] + busy * more_error * squared_step(k),
                                chosen->errors[k] / 2, energy);
        out->nonzeros[k] = chosen->nonzeros[k];
    }
}

#endif
