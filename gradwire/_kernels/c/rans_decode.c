/* The rANS decoder. A cell of its table, one for each slot, is
 * token | (slot - cumulative frequency) << 8 | (frequency - 1) << 20.
 * The minus one lets a lone token own all 4096 slots.
 */
#include "rans_side.h"

/* A chunk reads at most one word a symbol, and a vector load looks this much further. */
enum { LOOKAHEAD = 16 };

typedef struct {
    uint32_t states[MAX_LANES];
    const uint32_t *cells;
    const uint8_t *words;
    unsigned lanes, resolution;
    simd_decoder_tables simd;
} decoder;

#define HOOKS rans_decode.h
#include "simd/hooks.h"

static void fill_cells(const table *t, unsigned resolution, uint32_t *cells) {
    for (unsigned token = t->first; token <= t->last; token++) {
        uint32_t freq = (uint32_t)t->freq[token] << (resolution - t->resolution);
        for (uint32_t i = 0; i < freq; i++) cells[i] = token | i << 8 | (freq - 1) << 20;
        cells += freq;
    }
}

INLINE uint32_t pop(uint32_t x, const uint32_t *cells, unsigned resolution, const uint8_t **words,
                    uint8_t *token) {
    uint32_t cell = cells[x & ((1u << resolution) - 1)];
    *token = (uint8_t)cell;
    const uint32_t q = x >> resolution;
    x = (cell >> 20) * q + (q + (cell >> 8 & 4095));
    const uint32_t refilled = x << 16 | (uint32_t)load(2, *words, 0);
    *words += 2 * (x < STATE_FLOOR);
    return if_below(x, STATE_FLOOR, refilled, x);
}

/* Decodes whole rounds of `n` symbols; `tables` is NULL without contexts. */
INLINE void rounds_scalar(const unsigned lanes, decoder *d, const uint8_t *tables, size_t n,
                          uint8_t *tokens) {
    uint32_t x[MAX_LANES];
    const uint8_t *words = d->words;
    const uint32_t *cells = d->cells;
    const unsigned resolution = d->resolution;
    for (unsigned lane = 0; lane < lanes; lane++) x[lane] = d->states[lane];
    for (size_t i = 0; i < n; i += lanes) {
        UNROLL for (unsigned lane = 0; lane < lanes; lane++) {
            size_t start = tables ? (size_t)tables[i + lane] << resolution : 0;
            x[lane] = pop(x[lane], cells + start, resolution, &words, tokens + i + lane);
        }
    }
    for (unsigned lane = 0; lane < lanes; lane++) d->states[lane] = x[lane];
    d->words = words;
}

INLINE void rounds(decoder *d, const uint8_t *tables, size_t n, uint8_t *tokens) {
    const unsigned lanes = d->lanes;
    if (simd_rounds(lanes, d, tables, n, tokens)) return;
    if (lanes == 1) rounds_scalar(1, d, tables, n, tokens);
    if (lanes == 2) rounds_scalar(2, d, tables, n, tokens);
    if (lanes == 4) rounds_scalar(4, d, tables, n, tokens);
    if (lanes == 8) rounds_scalar(8, d, tables, n, tokens);
    if (lanes > 8) rounds_scalar(lanes, d, tables, n, tokens);
}

static void decode_tokens(decoder *d, const uint8_t *tables, size_t n, uint8_t *tokens) {
    size_t whole = n - n % d->lanes;
    if (tables) {
        rounds(d, tables, whole, tokens);
    } else {
        rounds(d, NULL, whole, tokens);
    }
    for (size_t i = whole; i < n; i++) {
        const uint32_t *cells = d->cells + (tables ? (size_t)tables[i] << d->resolution : 0);
        d->states[i - whole] =
            pop(d->states[i - whole], cells, d->resolution, &d->words, tokens + i);
    }
}

/* The cells of one table fit on the stack. */
size_t gw_rans_decode_scratch(size_t tables) { return tables > 1 ? tables << MAX_RESOLUTION : 0; }

int64_t gw_rans_decode(bytes_in side, bytes_in coded, size_t lanes, size_t width, size_t mantissa,
                       size_t shift, items_in row_classes, items_in column_classes, size_t tables,
                       size_t floor, u32_out scratch, items_out symbols) {
    const size_t n = symbols.n, item = symbols.item;
    contexts c;
    REQUIRE(lanes && lanes <= MAX_LANES && !(lanes & (lanes - 1)));
    REQUIRE(coded.n >= 4 * lanes && coded.n % 2 == 0);
    REQUIRE(width <= 8 * item && item <= 8 && mantissa <= 7 && shift <= width);
    REQUIRE(make_contexts(row_classes, column_classes, tables, floor, n, &c));
    REQUIRE(scratch.n >= gw_rans_decode_scratch(tables));
    token_form form = {(unsigned)mantissa, (unsigned)shift};
    bit_reader bits = {side.data, side.n, 0};

    uint32_t one_table[1 << MAX_RESOLUTION], *cells = c.tables == 1 ? one_table : scratch.data;
    decoder d;
    d.cells = cells;
    d.words = coded.data + 4 * lanes;
    d.lanes = (unsigned)lanes;
    d.resolution = 0;
    table read[MAX_TABLES];
    read[0].first = read[0].last = 0;
    bool any_extra = false;
    for (int t = 0; t < c.tables; t++) {
        int status = read_table(&bits, form, (unsigned)width, read + t);
        if (status) return status;
        d.resolution = MAX(d.resolution, read[t].resolution);
        any_extra |= read[t].last >= first_with_extra(form);
    }
    for (int t = 0; t < c.tables; t++)
        fill_cells(read + t, d.resolution, cells + (t << d.resolution));
    simd_prepare(&d, read, c.tables);
    memcpy(d.states, coded.data, 4 * lanes);
    for (size_t lane = 0; lane < lanes; lane++)
        if (d.states[lane] < STATE_FLOOR) return GW_RANS_STATE;

    /* The inner loops check no bounds: the last words move to a buffer with a chunk to spare. */
    uint8_t tail[4 * (CHUNK + LOOKAHEAD)];
    const uint8_t *end = coded.data + coded.n;
    const size_t reach = 2 * (MIN(n, CHUNK) + LOOKAHEAD);
    bool in_tail = false;
    for (size_t from = 0; from < n; from += CHUNK) {
        uint8_t picked[CHUNK], tokens[CHUNK];
        size_t run = MIN(n - from, CHUNK), left = (size_t)(end - d.words);
        if (!in_tail && left < reach) {
            memcpy(tail, d.words, left);
            memset(tail + left, 0, reach);
            d.words = tail;
            end = tail + left;
            in_tail = true;
        }
        if (c.tables > 1) pick_tables(&c, from, run, picked);
        if (c.tables == 1 && read[0].first == read[0].last) {
            memset(tokens, (int)read[0].last, run);
        } else {
            decode_tokens(&d, c.tables > 1 ? picked : NULL, run, tokens);
        }
        if (d.words > end) return GW_RANS_WORDS;
        uint8_t *part = (uint8_t *)symbols.data + from * item;
        REQUIRE(!BY_SIZE(item, expand, tokens, run, form, any_extra, &bits, part));
    }
    if (d.words != end) return GW_RANS_WORDS;
    for (size_t lane = 0; lane < lanes; lane++)
        if (d.states[lane] != STATE_FLOOR) return GW_RANS_STATE;
    return used_up(&bits) ? 0 : GW_BITS;
}
