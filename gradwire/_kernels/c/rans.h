/* What the rANS encoder and decoder share: tokens, contexts and the constants of the spec. */
#ifndef GW_RANS_H
#define GW_RANS_H

#include "bit_string.h"
#include "simd/if_below.h"
#include "tables.h"

enum {
    TOKENS = 256,
    MAX_TABLES = 32,
    MAX_RESOLUTION = 12,
    MAX_LANES = 128,
    STATE_FLOOR = 1 << 16,
    /* Symbols go through every stage this many at a time, so that the stages meet in L1. */
    CHUNK = 4096,
};

#define HOOKS rans.h
#include "simd/hooks.h"

typedef struct {
    unsigned mantissa, shift;
} token_form;

INLINE unsigned token_exponent(token_form form, unsigned token) {
    return MAX(token >> form.mantissa, 1) - 1;
}
INLINE unsigned token_extra(token_form form, unsigned token) {
    return token_exponent(form, token) + form.shift;
}
INLINE unsigned token_top(token_form form, unsigned token) {
    return token - (token_exponent(form, token) << form.mantissa);
}

/* The lowest token that has extra bits. */
INLINE unsigned first_with_extra(token_form form) { return form.shift ? 0 : 2u << form.mantissa; }

/* Where most of 64 tokens have extra bits, those of four at a time go through the bit string as
 * one field, and vectors put such fields together or take them apart. */
enum { DENSE_FROM = 20, DENSE_EXTRA = 14 };

/* Gives whether every count is at most DENSE_EXTRA. */
INLINE bool count_extra(const uint8_t *restrict tokens, token_form form, uint32_t *restrict each,
                        uint32_t *restrict by_two) {
    uint32_t most = 0;
    for (size_t i = 0; i < 64; i++) each[i] = token_extra(form, tokens[i]);
    for (size_t i = 0; i < 64; i++) most = MAX(most, each[i]);
    for (size_t i = 0; i < 32; i++) by_two[i] = each[2 * i] + each[2 * i + 1];
    return most <= DENSE_EXTRA;
}

INLINE bool is_dense(int size, size_t n, uint64_t mask) {
    /* Shifts that differ by lane come only with the wider vectors. */
    return VECTOR_BYTES > 16 && size <= 4 && n >= 64 && __builtin_popcountll(mask) >= DENSE_FROM;
}

/* A bit for each of n <= 64 tokens that is at least `least`. */
INLINE uint64_t tokens_at_least(const uint8_t *tokens, size_t n, unsigned least) {
    uint64_t mask = 0;
    size_t i = simd_tokens_at_least(tokens, n, least, &mask);
    uint8_t most = 0;
    for (size_t j = i; j < n; j++) most = MAX(most, tokens[j]);
    for (; most >= least && i < n; i++) mask |= (uint64_t)(tokens[i] >= least) << i;
    return mask;
}

typedef struct {
    const uint8_t *row_classes, *column_classes;
    size_t columns;
    int tables, floor;
} contexts;

/* Gives whether the arguments describe `n` symbols. One table needs no classes. */
INLINE bool make_contexts(items_in rows, items_in columns, size_t tables, size_t floor, size_t n,
                          contexts *c) {
    *c = (contexts){rows.data, columns.data, columns.n, (int)tables, (int)floor};
    return tables == 1 ||
           (tables && tables <= MAX_TABLES && floor < 256 && rows.item == 1 && columns.item == 1 &&
            columns.n && n % columns.n == 0 && n / columns.n == rows.n);
}

/* The table of each of `n` symbols, from symbol `from` on. */
INLINE void pick_tables(const contexts *c, size_t from, size_t n, uint8_t *restrict out) {
    size_t row = from / c->columns, column = from % c->columns;
    const uint8_t last = (uint8_t)(c->tables - 1);
    for (; n; row++, column = 0) {
        const uint8_t *classes = c->column_classes + column;
        /* Clamping the column's class first keeps every step within a byte. */
        const int base = c->row_classes[row] - c->floor;
        uint8_t low = (uint8_t)MAX(-base, 0), high = (uint8_t)MIN(MAX(last - base, 0), 255);
        /* Or Clang, knowing that these were wider, compares in 32 bits. */
        __asm__("" : "+r"(low), "+r"(high));
        const uint8_t offset = (uint8_t)MIN(base, last);
        size_t run = MIN(n, c->columns - column);
        for (size_t i = 0; i < run; i++) {
            const uint8_t raised = MAX(classes[i], low);
            const uint8_t clamped = MIN(raised, high);
            out[i] = (uint8_t)(clamped + offset);
        }
        out += run;
        n -= run;
    }
}

#endif
