/* The rANS encoder. It walks the symbols backwards and fills its buffer from the end, so that the
 * decoder reads forwards. A cell of its table is frequency | cumulative frequency << 16.
 */
#include "rans.h"

/* Below this the quotient of a state and a frequency is too long for a float to estimate. */
enum { VECTOR_RESOLUTION = 10 };
/* A vector store reaches this far below the words that it keeps. */
enum { SPARE_WORDS = 16 };

typedef struct {
    uint32_t states[MAX_LANES];
    uint32_t cells[MAX_TABLES * TOKENS];
    uint16_t *words;
    unsigned lanes, resolution;
    bool few_words;
    simd_encoder_tables simd;
} encoder;

#define HOOKS rans_encode.h
#include "simd/hooks.h"

/* The cell of each of `n` tokens. `tables` is NULL without contexts. */
INLINE void look_up(const encoder *e, const uint8_t *tokens, const uint8_t *tables, size_t n,
                    uint32_t *restrict cells) {
    size_t i = simd_look_up(e, tokens, tables, n, cells);
    /* The empty statement keeps compilers from using gathers, which are slower than plain loads. */
    for (; i + 4 <= n; i += 4) {
        UNROLL for (size_t k = i; k < i + 4; k++) {
            uint32_t cell = e->cells[(tables ? tables[k] * TOKENS : 0) + tokens[k]];
            __asm__("" : "+r"(cell));
            cells[k] = cell;
        }
    }
    for (; i < n; i++) cells[i] = e->cells[(tables ? tables[i] * TOKENS : 0) + tokens[i]];
}

INLINE uint32_t push(uint32_t x, uint32_t cell, unsigned resolution, uint16_t **words) {
    const uint32_t freq = cell & 0xFFFF,
                   most = (uint32_t)(((uint64_t)freq << 32 >> resolution) - 1);
    (*words)[-1] = (uint16_t)x;
    *words -= most < x;
    x = if_below(most, x, x >> 16, x);
    __extension__ typedef unsigned __int128 wide;
    const uint32_t q = (uint32_t)((wide)(x + 1ull) * gw_inverses[freq] >> 64);
    return q * ((1u << resolution) - freq) + (x + (cell >> 16));
}

/* Codes whole rounds of `n` symbols, given their cells. */
INLINE void rounds_scalar(const unsigned lanes, encoder *e, const uint32_t *cells, size_t n) {
    uint32_t x[MAX_LANES];
    uint16_t *words = e->words;
    const unsigned resolution = e->resolution;
    for (unsigned lane = 0; lane < lanes; lane++) x[lane] = e->states[lane];
    for (size_t i = n; i; i -= lanes) {
        UNROLL for (unsigned lane = lanes; lane--;) {
            x[lane] = push(x[lane], cells[i - lanes + lane], resolution, &words);
        }
    }
    for (unsigned lane = 0; lane < lanes; lane++) e->states[lane] = x[lane];
    e->words = words;
}

/* One lane waits on its own state. Where words are rare, a branch can write them, and then each
 * quotient follows from the one before by a single product. As a state is below freq << (32 -
 * resolution), 64 bits hold its product with an inverse that is precise enough to be exact. */
NOT_INLINE void rounds_of_few_words(encoder *e, const uint32_t *cells, size_t n) {
    const unsigned resolution = e->resolution, spare = 32 - resolution, point = 32 + resolution;
    /* The state is base + q * gap. */
    uint64_t base = e->states[0], q = 0, gap = 0;
    while (n--) {
        const uint32_t freq = cells[n] & 0xFFFF;
        const uint64_t inverse = (gw_inverses[freq] >> spare) + 1;
        uint64_t x = base + q * gap, factor = gap * inverse;
        /* Or compilers would factor the inverse out again. */
        __asm__("" : "+r"(factor));
        uint64_t product = base * inverse + q * factor;
        if (!LIKELY(x >> spare < freq)) *--e->words = (uint16_t)x, x >>= 16, product = x * inverse;
        base = x + (cells[n] >> 16), q = product >> point, gap = (1u << resolution) - freq;
    }
    e->states[0] = (uint32_t)(base + q * gap);
}

INLINE void rounds(encoder *e, const uint32_t *cells, size_t n) {
    const unsigned lanes = e->lanes;
    if (e->resolution >= VECTOR_RESOLUTION && simd_rounds(lanes, e, cells, n)) return;
    if (lanes == 1 && e->few_words) rounds_of_few_words(e, cells, n);
    if (lanes == 1 && !e->few_words) rounds_scalar(1, e, cells, n);
    if (lanes == 2) rounds_scalar(2, e, cells, n);
    if (lanes == 4) rounds_scalar(4, e, cells, n);
    if (lanes == 8) rounds_scalar(8, e, cells, n);
    if (lanes > 8) rounds_scalar(lanes, e, cells, n);
}

/* The highest token that has a frequency. */
static unsigned last_token(const uint16_t *freq) {
    unsigned last = TOKENS - 1;
    while (last >= 4 && !load(8, freq, last / 4)) last -= 4;
    while (last && !freq[last]) last--;
    return last;
}

/* At most one word for each token, and two for each state. */
size_t gw_rans_encode_bound(size_t count, size_t lanes) { return count + 2 * lanes + SPARE_WORDS; }

int64_t gw_rans_encode(bytes_in tokens, items_in row_classes, items_in column_classes,
                       size_t tables, size_t floor, u16_in frequencies, bytes_in resolutions,
                       size_t lanes, u16_out out) {
    const uint16_t *freq = frequencies.data;
    const size_t n = tokens.n;
    contexts c;
    REQUIRE(make_contexts(row_classes, column_classes, tables, floor, n, &c));
    REQUIRE(lanes && lanes <= MAX_LANES && !(lanes & (lanes - 1)));
    REQUIRE(frequencies.n == tables * TOKENS && resolutions.n == tables);
    REQUIRE(out.n >= gw_rans_encode_bound(n, lanes));
    encoder e;
    e.words = out.data + out.n;
    e.lanes = (unsigned)lanes;
    e.resolution = 0;
    for (int table = 0; table < c.tables; table++)
        e.resolution = MAX(e.resolution, resolutions.data[table]);
    REQUIRE(e.resolution <= MAX_RESOLUTION);
    for (int table = 0; table < c.tables; table++) {
        const uint16_t *own = freq + table * TOKENS;
        uint32_t *cells = e.cells + table * TOKENS, sum = 0;
        /* A token that appeared after counting must not divide by zero. */
        for (unsigned t = 0; t < TOKENS; t++) cells[t] = 1;
        for (unsigned t = 0, last = last_token(own); t <= last; t++) {
            const uint32_t f = (uint32_t)own[t] << (e.resolution - resolutions.data[table]);
            cells[t] = MIN(MAX(f, 1), 1u << MAX_RESOLUTION) | sum << 16;
            sum += f;
        }
    }
    e.few_words = 2 * (e.cells[(tables - 1) * TOKENS] & 0xFFFF) > 1u << e.resolution;
    simd_prepare(&e, freq, c.tables, tokens.data, n);
    for (size_t lane = 0; lane < lanes; lane++) e.states[lane] = STATE_FLOOR;
    for (size_t end = n; end;) {
        _Alignas(64) uint8_t picked[CHUNK];
        _Alignas(64) uint32_t cells[CHUNK];
        size_t from = (end - 1) / CHUNK * CHUNK, run = end - from;
        if (c.tables > 1) {
            pick_tables(&c, from, run, picked);
            look_up(&e, tokens.data + from, picked, run, cells);
        } else {
            look_up(&e, tokens.data + from, NULL, run, cells);
        }
        while (run % lanes) {
            run--;
            e.states[run % lanes] = push(e.states[run % lanes], cells[run], e.resolution, &e.words);
        }
        rounds(&e, cells, run);
        end = from;
    }
    e.words -= 2 * lanes;
    memcpy(e.words, e.states, 4 * lanes);
    return e.words - out.data;
}

static bit_writer write_table(bit_writer w, const uint16_t *freq, unsigned last,
                              unsigned resolution) {
    unsigned first = 0, previous = (1u << resolution) / 8;
    while (first < last && !freq[first]) first++;
    write_short(&w, resolution | first << 4 | last << 12, 20);
    for (unsigned t = first; t < last; previous = freq[t++]) {
        unsigned order = MAX(bitlen(previous), 1) - 1, zeros = bitlen((freq[t] >> order) + 1u) - 1;
        write_short(&w, 1u << zeros, zeros + 1);
        write_short(&w, freq[t] - (((1u << zeros) - 1) << order), zeros + order);
    }
    return w;
}

INLINE int64_t write_extra(int size, const void *symbols, const uint8_t *tokens, size_t n,
                           token_form form, bit_writer w) {
    for (size_t from = 0; first_with_extra(form) < TOKENS && from < n; from += 64) {
        uint64_t mask = tokens_at_least(tokens + from, MIN(n - from, 64), first_with_extra(form));
        uint32_t each[64], by_two[32], bits[64], pairs[32];
        if (is_dense(size, n - from, mask) && count_extra(tokens + from, form, each, by_two)) {
            for (size_t i = 0; i < 64; i++)
                bits[i] = (uint32_t)load(size, symbols, from + i) & ~(~0u << each[i]);
            for (size_t i = 0; i < 32; i++) pairs[i] = bits[2 * i] | bits[2 * i + 1] << each[2 * i];
            for (size_t i = 0; i < 32; i += 2)
                write_short(&w, pairs[i] | (uint64_t)pairs[i + 1] << by_two[i],
                            by_two[i] + by_two[i + 1]);
            continue;
        }
        for (; mask; mask &= mask - 1) {
            size_t i = from + (size_t)__builtin_ctzll(mask);
            unsigned extra = token_extra(form, tokens[i]) & 63;
            write_bits(&w, load(size, symbols, i) & ((1ull << extra) - 1), extra);
        }
    }
    return bytes_written(&w);
}

/* The model's bits are an estimate, and a bit writer stores eight bytes at a time. */
size_t gw_rans_side_bound(size_t bits) { return bits / 8 + 32; }

int64_t gw_rans_side(items_in symbols, bytes_in tokens, size_t mantissa, size_t shift,
                     u16_in frequencies, bytes_in resolutions, bytes_out out) {
    REQUIRE(tokens.n == symbols.n && mantissa <= 7 && shift < 64);
    REQUIRE(frequencies.n == resolutions.n * TOKENS);
    bit_writer w = {.data = out.data, .size = out.n};
    const token_form form = {(unsigned)mantissa, (unsigned)shift};
    size_t with_extra = 0;
    for (size_t table = 0; table < resolutions.n; table++) {
        const uint16_t *freq = frequencies.data + table * TOKENS;
        const unsigned last = last_token(freq);
        w = write_table(w, freq, last, resolutions.data[table] & 15);
        if (last >= first_with_extra(form)) with_extra = symbols.n;
    }
    return BY_SIZE(symbols.item, write_extra, symbols.data, tokens.data, with_extra, form, w);
}
