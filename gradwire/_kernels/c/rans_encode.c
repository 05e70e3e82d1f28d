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

INLINE void rounds(encoder *e, const uint32_t *cells, size_t n) {
    const unsigned lanes = e->lanes;
    if (e->resolution >= VECTOR_RESOLUTION && lanes >= 16 && simd_rounds(lanes, e, cells, n))
        return;
    if (lanes == 1) rounds_scalar(1, e, cells, n);
    if (lanes == 2) rounds_scalar(2, e, cells, n);
    if (lanes == 4) rounds_scalar(4, e, cells, n);
    if (lanes == 8) rounds_scalar(8, e, cells, n);
    if (lanes > 8) rounds_scalar(lanes, e, cells, n);
}

/* rans_encode(tokens, row classes, column classes, tables, floor, frequencies, resolutions, lanes,
 *             out) -> the index in `out`, an array of words, where the states and words begin */
KERNEL(rans_encode) {
    const uint8_t *tokens = a[0].data, *resolutions = a[6].data;
    const uint16_t *freq = a[5].data;
    size_t n = bytes_of(a[0]), lanes = a[7].i;
    contexts c;
    REQUIRE(read_contexts(a + 1, n, &c) && lanes && lanes <= MAX_LANES && !(lanes & (lanes - 1)));
    REQUIRE(a[5].item == 2 && a[5].n == a[3].i * TOKENS && bytes_of(a[6]) == a[3].i);
    REQUIRE(a[8].item == 2 && a[8].n >= n + 2 * lanes + SPARE_WORDS);
    encoder e;
    e.words = (uint16_t *)a[8].data + a[8].n;
    e.lanes = (unsigned)lanes;
    e.resolution = 0;
    for (int table = 0; table < c.tables; table++)
        e.resolution = MAX(e.resolution, resolutions[table]);
    REQUIRE(e.resolution <= MAX_RESOLUTION);
    for (int table = 0; table < c.tables; table++) {
        for (uint32_t t = 0, sum = 0; t < TOKENS; t++) {
            uint32_t f = (uint32_t)freq[table * TOKENS + t] << (e.resolution - resolutions[table]);
            /* A token that appeared after counting must not divide by zero. */
            e.cells[table * TOKENS + t] = MIN(MAX(f, 1), 1u << MAX_RESOLUTION) | sum << 16;
            sum += f;
        }
    }
    simd_prepare(&e, freq, c.tables, n);
    for (size_t lane = 0; lane < lanes; lane++) e.states[lane] = STATE_FLOOR;
    for (size_t end = n; end;) {
        _Alignas(64) uint8_t tables[CHUNK];
        _Alignas(64) uint32_t cells[CHUNK];
        size_t from = (end - 1) / CHUNK * CHUNK, run = end - from;
        if (c.tables > 1) {
            pick_tables(&c, from, run, tables);
            look_up(&e, tokens + from, tables, run, cells);
        } else {
            look_up(&e, tokens + from, NULL, run, cells);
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
    return e.words - (uint16_t *)a[8].data;
}

static bit_writer write_table(bit_writer w, const uint16_t *freq, unsigned resolution) {
    unsigned first = 0, last = TOKENS - 1, previous = (1u << resolution) / 8;
    while (first < last && !freq[first]) first++;
    while (first < last && !freq[last]) last--;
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

/* rans_side(symbols, tokens, mantissa, shift, frequencies, resolutions, out) -> bytes written */
KERNEL(rans_side) {
    const uint8_t *resolutions = a[5].data;
    REQUIRE(bytes_of(a[1]) == a[0].n && a[2].i <= 7 && a[3].i < 64);
    REQUIRE(a[4].item == 2 && a[4].n == bytes_of(a[5]) * TOKENS);
    bit_writer w = {.data = a[6].data, .size = bytes_of(a[6])};
    for (size_t table = 0; table < bytes_of(a[5]); table++)
        w = write_table(w, (const uint16_t *)a[4].data + table * TOKENS, resolutions[table] & 15);
    token_form form = {(unsigned)a[2].i, (unsigned)a[3].i};
    return BY_SIZE(a[0].item, write_extra, a[0].data, a[1].data, a[0].n, form, w);
}
