/* Reading the bit string at the side of an rANS stream: its tables, and then its extra bits. */
#ifndef GW_RANS_SIDE_H
#define GW_RANS_SIDE_H

#include "rans.h"

typedef struct {
    uint16_t freq[TOKENS];
    unsigned resolution, first, last;
} table;

static int read_table(bit_reader *r, token_form form, unsigned width, table *t) {
    t->resolution = (unsigned)read_short(r, 4);
    t->first = (unsigned)read_short(r, 8);
    t->last = (unsigned)read_short(r, 8);
    if (overran(r)) return GW_BITS;
    if (t->resolution > MAX_RESOLUTION || t->last < t->first) return GW_RANS_TABLE;
    if (bitlen(token_top(form, t->last)) + token_extra(form, t->last) > width) return GW_RANS_TABLE;
    uint32_t left = 1u << t->resolution, previous = left / 8;
    for (unsigned token = t->first; token < t->last; token++) {
        unsigned order = MAX(bitlen(previous), 1) - 1;
        unsigned zeros = (unsigned)__builtin_ctzll(peek(r) | 1 << 13);
        r->at += MIN(zeros + 1, 13);
        if (zeros > 12) return overran(r) ? GW_BITS : GW_RANS_TABLE;
        previous = (((1u << zeros) - 1) << order) + (uint32_t)read_short(r, zeros + order);
        if (overran(r)) return GW_BITS;
        if (previous >= left) return GW_RANS_TABLE;
        t->freq[token] = (uint16_t)previous;
        left -= previous;
    }
    t->freq[t->last] = (uint16_t)left;
    return 0;
}

/* Most tokens are their symbols, so all are copied and the few with extra bits are then corrected.
 */
INLINE int64_t expand(int size, const uint8_t *restrict tokens, size_t n, token_form form,
                      bool any_extra, bit_reader *side, void *restrict symbols) {
    bit_reader r = *side;
    if (!form.shift) {
        for (size_t i = 0; i < n; i++) store(size, symbols, i, tokens[i]);
    }
    for (size_t from = 0; any_extra && from < n; from += 64) {
        uint64_t mask = tokens_at_least(tokens + from, MIN(n - from, 64), first_with_extra(form));
        uint32_t each[64], by_two[32], bits[64], pairs[32];
        if (is_dense(size, n - from, mask) && count_extra(tokens + from, form, each, by_two)) {
            for (size_t i = 0; i < 32; i += 2) {
                const uint64_t field = peek(&r);
                pairs[i] = (uint32_t)field, pairs[i + 1] = (uint32_t)(field >> by_two[i]);
                r.at += by_two[i] + by_two[i + 1];
            }
            for (size_t i = 0; i < 32; i++)
                bits[2 * i] = pairs[i], bits[2 * i + 1] = pairs[i] >> each[2 * i];
            for (size_t i = 0; i < 64; i++)
                store(size, symbols, from + i,
                      token_top(form, tokens[from + i]) << each[i] | (bits[i] & ~(~0u << each[i])));
            continue;
        }
        for (; mask; mask &= mask - 1) {
            size_t i = from + (size_t)__builtin_ctzll(mask);
            unsigned extra = token_extra(form, tokens[i]);
            uint64_t top = (uint64_t)token_top(form, tokens[i]) << (extra & 63);
            store(size, symbols, i, top | read_bits(&r, extra));
        }
    }
    *side = r;
    return 0;
}

#endif
