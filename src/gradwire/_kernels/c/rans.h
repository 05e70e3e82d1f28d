/* What the rANS encoder and decoder share: tokens, contexts and the constants of the spec. */
#ifndef GW_RANS_H
#define GW_RANS_H

#include "bit_string.h"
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

/* A bit for each of n <= 64 tokens that is at least `least`. */
INLINE uint64_t tokens_at_least(const uint8_t *tokens, size_t n, unsigned least) {
#if defined(GW_AVX512)
    __mmask64 present = low_bits((unsigned)n);
    return _mm512_mask_cmpge_epu8_mask(present, _mm512_maskz_loadu_epi8(present, tokens),
                                       _mm512_set1_epi8((char)least));
#else
    uint64_t mask = 0;
    size_t i = 0;
#if defined(GW_AVX2)
    for (; i + 32 <= n; i += 32) {
        __m256i t = _mm256_loadu_si256((const void *)(tokens + i));
        __m256i same = _mm256_cmpeq_epi8(t, _mm256_max_epu8(t, _mm256_set1_epi8((char)least)));
        mask |= (uint64_t)(uint32_t)_mm256_movemask_epi8(same) << i;
    }
#endif
    uint8_t most = 0;
    for (size_t j = i; j < n; j++) most = MAX(most, tokens[j]);
    for (; most >= least && i < n; i++) mask |= (uint64_t)(tokens[i] >= least) << i;
    return mask;
#endif
}

typedef struct {
    const uint8_t *row_classes, *column_classes;
    size_t columns;
    int tables, floor;
} contexts;

/* From four arguments: row classes, column classes, tables, floor. One table needs no classes. */
INLINE bool read_contexts(const gw_arg *a, size_t n, contexts *c) {
    *c = (contexts){a[0].data, a[1].data, a[1].n, (int)a[2].i, (int)a[3].i};
    return a[2].i == 1 || (a[2].i && a[2].i <= MAX_TABLES && a[3].i < 256 && a[0].item == 1 &&
                           a[1].item == 1 && a[1].n && n % a[1].n == 0 && n / a[1].n == a[0].n);
}

/* The table of each of `n` symbols, from symbol `from` on. */
INLINE void pick_tables(const contexts *c, size_t from, size_t n, uint8_t *restrict out) {
    size_t row = from / c->columns, column = from % c->columns;
    const int16_t last = (int16_t)(c->tables - 1);
    for (; n; row++, column = 0) {
        const uint8_t *classes = c->column_classes + column;
        const int16_t base = (int16_t)(c->row_classes[row] - c->floor);
        size_t run = MIN(n, c->columns - column);
        for (size_t i = 0; i < run; i++) {
            int16_t table = (int16_t)(base + classes[i]);
            table = MAX(table, 0);
            out[i] = (uint8_t)MIN(table, last);
        }
        out += run;
        n -= run;
    }
}

#endif
