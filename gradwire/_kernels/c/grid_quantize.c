/* The `grid` blocks of a batch: codes for every value, or a list of those that are not zero. */
#include "grid_rounder.h"

enum { MAX_TABLES = 32, OCTAVES = 24 };
/* With more than one code in so many not zero, a list is never the smaller. */
enum { LIST_FROM = 8 };
/* In bits: the fixed fields of an rANS stream, of each of its tables, and of a list's two streams.
 */
enum { RANS_BITS = 80, TABLE_BITS = 60, LIST_BITS = 56 };
enum { MOST_LANE_BYTES = 384 };
/* A list is several times quicker at both ends, which is worth this share of its size. */
static const float LIST_FAVOUR = 0.98f;

INLINE float choice_bits(float all, float chosen) {
    return count_bits(chosen) + count_bits(all - chosen) - count_bits(all);
}

/* The gaps before the codes that are not zero, of which `gaps` takes at most `most`. */
INLINE int64_t find_gaps(int size, const void *codes, size_t n, size_t most, uint32_t *gaps) {
    const size_t word = 8 / (size_t)size;
    size_t count = 0, next = 0;
    for (size_t from = 0; from < n; from += word) {
        uint64_t bits = 0;
        const uint8_t *at = (const uint8_t *)codes + from * (size_t)size;
        if (LIKELY(from + word <= n)) {
            bits = load(8, at, 0);
        } else {
            memcpy(&bits, at, (n - from) * (size_t)size);
        }
        while (bits && count < most) {
            const unsigned place = (unsigned)__builtin_ctzll(bits) / (8 * (unsigned)size);
            gaps[count++] = (uint32_t)(from + place - next), next = from + place + 1;
            bits &= ~low_bits(8 * (unsigned)size * (place + 1));
        }
    }
    return (int64_t)count;
}

/* Whether these gaps take fewer bits than saying of each value whether it is zero. */
static bool list_is_smaller(const grid *g, const stream_table *streams, const uint32_t *gaps,
                            size_t count) {
    const shape s = g->shape;
    const size_t tables = g->contexts.tables;
    uint32_t octaves[OCTAVES] = {0}, nonzeros[MAX_TABLES] = {0};
    for (size_t k = 0, y = 0, x = 0; k < count; k++, x++) {
        octaves[MIN(bitlen(gaps[k]), (unsigned)OCTAVES - 1)]++;
        if ((x += gaps[k]) >= s.columns) y += x / s.columns, x %= s.columns;
        nonzeros[table_of(g, streams, MIN(y, s.rows - 1), x)]++;
    }
    /* Until a table pays, a sign takes two bits. */
    float listed = LIST_BITS + (float)MIN(count, (size_t)RANS_BITS) - count_bits((float)count);
    for (int k = 0; k < OCTAVES; k++)
        listed += count_bits((float)octaves[k]) + (float)octaves[k] * (float)MAX(k - 1, 0);
    listed += MIN(0.1f * (float)count, 4 * TABLE_BITS);
    float all[MAX_TABLES] = {tables == 1 ? (float)s.size : 0};
    if (tables > 1) {
        uint32_t rows[64] = {0}, columns[64] = {0};
        for (size_t y = 0; y < s.rows; y++) rows[streams->row_classes.data[y] % 64]++;
        for (size_t x = 0; x < s.columns; x++) columns[streams->column_classes.data[x] % 64]++;
        for (int y = 0; y < 64; y++) {
            for (int x = 0; rows[y] && x < 64; x++) {
                const int table = MIN(MAX(y + x - (int)g->contexts.floor, 0), (int)tables - 1);
                all[table] += (float)rows[y] * (float)columns[x];
            }
        }
    }
    float dense = RANS_BITS + (float)g->contexts.class_bits + TABLE_BITS * (float)tables;
    for (size_t t = 0; t < tables; t++) {
        /* No token gets less than one slot in 4,096, and at least two are not zero. */
        const float wasted = nonzeros[t] ? MAX(all[t] * (2.5f / 4096) - (float)nonzeros[t], 0) : 0;
        dense += choice_bits(all[t], (float)nonzeros[t]) + wasted;
    }
    return listed * LIST_FAVOUR < dense;
}

INLINE int64_t keep_listed(int size, void *codes, size_t n, const uint32_t *gaps, size_t count) {
    for (size_t k = 0, at = 0; k < count && (at += gaps[k]) < n; k++, at++)
        store(size, codes, k, load(size, codes, at));
    return 0;
}

size_t gw_round_to_grids_scratch(size_t longest) { return MAX(longest, (size_t)WINDOW); }

int64_t gw_round_to_grids(f32_in values, u64_in shapes, f32_in scales, f64_in sizes,
                          f64_in settings, f32_in fitted, items_out codes, u32_out gaps,
                          u64_out grids, f32_out magnitudes, f64_out errors, u64_out streams,
                          bytes_out row_classes, bytes_out column_classes, f32_out scratch) {
    REQUIRE(codes.item <= 4 && codes.n >= values.n);
    const float slope = READ_CONSTANTS(fitted).slope;
    stream_table table = {streams, row_classes, column_classes, 0, {0}};
    window w;
    fill_dither(&w, MIN(values.n, (size_t)WINDOW));
    while (shapes.n) {
        const shape s = TAKE_SHAPE(shapes);
        REQUIRE(s.size <= 1 << 22);
        const double *own = TAKE(settings, GW_SETTINGS), *size = TAKE(sizes, 2);
        grid g = {TAKE(values, s.size), TAKE(scales, s.rows + s.columns), s, NO_CONTEXTS,
                  .largest = (float)size[0]};
        const items_out out = {codes.data, s.size, codes.item};
        levels found = {.count = 1, .error = size[1]};
        size_t count = 0;
        /* No rounding sends less than a fifth of a nominal step. */
        if (own[GW_STEP] && g.largest > own[GW_STEP] / 5) {
            REQUIRE(!set_up(&g, own, fitted, &table, scratch));
            REQUIRE(2 * g.largest / g.step + 4 < (float)(1ull << 8 * codes.item));
            level_sums sums = {0};
            count = round_rows(&g, NULL, &w, out, &sums);
            if (count) found = fit_levels(&g, &sums, own[GW_STEP], slope);
        }
        bool listed = count && !g.rounding.trellis && (g.entries || count * LIST_FROM <= s.size);
        if (listed) {
            REQUIRE(count <= gaps.n);
            count = (size_t)BY_CODE_SIZE(out.item, find_gaps, out.data, s.size, count, gaps.data);
            listed = g.entries || list_is_smaller(&g, &table, gaps.data, count);
            if (listed) BY_CODE_SIZE(out.item, keep_listed, out.data, s.size, gaps.data, count);
        } else if (!count && own[GW_STEP] && own[GW_MUST_SEND] && g.largest) {
            size_t at = 0;
            while (at + 1 < s.size && fabsf(g.values[at]) != g.largest) at++;
            REQUIRE(gaps.n);
            store((int)out.item, out.data, 0, g.values[at] < 0 ? 1 : 2);
            *gaps.data = (uint32_t)at, count = listed = true, g.rounding.trellis = false;
            found = (levels){{g.largest}, 1, MAX(size[1] - size[0] * size[0], 0)};
        }
        count = listed || !count ? count : s.size;
        TAKE(gaps, listed ? count : 0);
        codes.data = (uint8_t *)codes.data + count * codes.item;
        const bool dense = count && !listed;
        REQUIRE(!add_stream(&table, dense ? s : (shape){1, count, count},
                            dense ? g.contexts : NO_CONTEXTS));
        uint64_t *fields = TAKE(grids, GW_GRID_FIELDS);
        fields[GW_COUNT] = count, fields[GW_LISTED] = listed;
        fields[GW_TRELLIS] = g.rounding.trellis, fields[GW_LEVELS] = found.count;
        memcpy(TAKE(magnitudes, 1 + CENTROIDS), found.magnitudes, sizeof found.magnitudes);
        *TAKE(errors, 1) = found.error;
    }
    return 0;
}

/* Evenly through the rows' order of scale, so that the few stand for them all. */
static size_t pick_rows(const grid *g, size_t share, uint32_t *order) {
    enum { KINDS = 256 };
    size_t ranks[KINDS + 1] = {0}, count = 0;
#define KIND(y) ((size_t)(bits_of(g->scales[y]) >> 21) % KINDS)
    for (size_t y = 0; y < g->shape.rows; y++) ranks[KIND(y) + 1]++;
    for (size_t k = 0; k < KINDS; k++) ranks[k + 1] += ranks[k];
    for (size_t y = 0; y < g->shape.rows && count < g->shape.rows / share; y++)
        if (ranks[KIND(y)]++ % share == share / 2) order[count++] = (uint32_t)y;
    return count;
}

/* Codes from 16 up are counted by half octaves. */
enum { OWN_TOKENS = 16, TOKENS = 64 };

/* Equal neighbours would wait on each other's store, so sets of counters take turns. */
enum { SETS = 4 };

/* Gives the extra bits. */
INLINE int64_t count_tokens(int size, const grid *g, const stream_table *streams, size_t y,
                            const void *codes, uint32_t counts[][SETS]) {
    enum { RUN = 256 };
    uint32_t cells[RUN], extra = 0;
    for (size_t from = 0; from < g->shape.columns; from += RUN) {
        const size_t n = MIN(g->shape.columns - from, RUN);
        for (size_t i = 0; i < n; i++) {
            const int32_t code = (int32_t)load(size, codes, from + i);
            /* A float's exponent and first bit of fraction tell the half octave. */
            const int32_t half_octaves = (bits_of((float)code) >> 22) - 2 * 127;
            cells[i] = (uint32_t)(code < OWN_TOKENS ? code : 8 + half_octaves) % TOKENS;
            extra += (uint32_t)(code < OWN_TOKENS ? 0 : (half_octaves >> 1) - 1);
        }
        for (size_t i = 0; g->contexts.tables > 1 && i < n; i++)
            cells[i] += (uint32_t)table_of(g, streams, y, from + i) * TOKENS;
        for (size_t i = 0; i < n; i++) counts[cells[i]][i % SETS]++;
    }
    return extra;
}

int64_t gw_probe_grid(f32_in values, f32_in scales, f64_in sizes, f64_in settings, f32_in fitted,
                      size_t share, bytes_out row_classes, bytes_out column_classes,
                      f32_out scratch, gw_grid_probe *result) {
    const shape s = {row_classes.n, column_classes.n, values.n};
    REQUIRE(s.rows * s.columns == s.size && scales.n == s.rows + s.columns && s.size <= 1 << 22);
    REQUIRE(share && share <= s.rows && sizes.n == 2 && settings.n == GW_SETTINGS);
    stream_table table = {{0}, row_classes, column_classes, 0, {0}};
    grid g = {values.data, scales.data, s, NO_CONTEXTS, .largest = (float)sizes.data[0]};
    uint32_t *order = (uint32_t *)TAKE(scratch, s.rows / share);
    void *memory = TAKE(scratch, s.rows / share * s.columns);
    REQUIRE(!set_up(&g, settings.data, fitted, &table, scratch));
    const size_t rows = pick_rows(&g, share, order);
    const items_out codes = {memory, rows * s.columns, 2 * g.largest / g.step + 4 < 256 ? 1 : 4};
    window w;
    fill_dither(&w, WINDOW);
    level_sums sums = {0};
    round_rows(&g, order, &w, codes, &sums);
    uint32_t counts[MAX_TABLES * TOKENS][SETS];
    memset(counts, 0, g.contexts.tables * TOKENS * sizeof *counts);
    double bits = 0, entries = 0;
    for (size_t k = 0; k < rows; k++) {
        const void *row = (const uint8_t *)memory + k * s.columns * codes.item;
        const size_t y = MIN(order[k], s.rows - 1);
        bits += (double)BY_CODE_SIZE(codes.item, count_tokens, &g, &table, y, row, counts);
    }
    for (size_t t = 0; t < g.contexts.tables; t++) {
        uint32_t all = 0;
        for (size_t k = 0; k < TOKENS; k++) {
            uint32_t count = 0;
            for (int set = 0; set < SETS; set++) count += counts[t * TOKENS + k][set];
            all += count, entries += count != 0, bits += count_bits((float)count);
        }
        bits -= count_bits((float)all), entries -= all != 0;
    }
    /* A sample looks more orderly than its source, by 1 / (2 ln 2) bits for each token in it. A
     * table's entry takes about a byte, and lanes up to a hundredth of the stream. */
    bits = (bits + 0.72 * entries) * (double)s.rows / (double)MAX(rows, 1);
    bits +=
        8 * entries + RANS_BITS + TABLE_BITS * (double)g.contexts.tables + g.contexts.class_bits;
    const float slope = READ_CONSTANTS(fitted).slope;
    *result = (gw_grid_probe){bits / 8 + MIN(bits / 1100, MOST_LANE_BYTES),
                              fit_levels(&g, &sums, settings.data[GW_STEP], slope).error};
    return 0;
}

int64_t gw_add_grids(u64_in shapes, items_in codes, u32_in gaps, u64_in grids, f32_in magnitudes,
                     f32_out values, f64_out energies) {
    enum { RUN = 1024 };
    while (shapes.n) {
        const shape s = TAKE_SHAPE(shapes);
        const uint64_t *fields = TAKE(grids, GW_GRID_FIELDS);
        const size_t count = fields[GW_COUNT], used = fields[GW_LEVELS];
        const bool listed = fields[GW_LISTED];
        REQUIRE(count <= codes.n && used <= 1 + CENTROIDS && (listed || !count || count == s.size));
        const bytes_in own = {(const uint8_t *)TAKE(magnitudes, 1 + CENTROIDS), 4 * used, 1};
        float *x = TAKE(values, s.size), run[RUN];
        double *energy = TAKE(energies, 1);
        if (count && !listed) {
            const items_in all = {codes.data, count, codes.item};
            REQUIRE(!gw_add_grid(all, fields[GW_TRELLIS], own, ARRAY(f32_out, x, count), energy));
        }
        for (size_t from = 0, at = 0; listed && from < count; from += RUN) {
            const size_t n = MIN(count - from, RUN);
            const items_in some = {(const uint8_t *)codes.data + from * codes.item, n, codes.item};
            const uint32_t *skipped = TAKE(gaps, n);
            REQUIRE(!gw_grid_expand(some, false, own, (reals_out){run, n, 4}, false));
            for (size_t k = 0; k < n; k++) {
                REQUIRE((at += skipped[k]) < s.size);
                x[at++] += run[k];
            }
        }
        codes.data = (const uint8_t *)codes.data + count * codes.item, codes.n -= count;
        if (listed || !count) *energy = energy_of(x, s.size);
    }
    return 0;
}
