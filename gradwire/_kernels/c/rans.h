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

/* a < b ? yes : no, without a branch: whether a word moves is as random as the data. */
INLINE uint32_t if_below(uint32_t a, uint32_t b, uint32_t yes, uint32_t no) {
#if defined(__x86_64__)
    __asm__("cmp %2, %1\n\tcmovb %3, %0" : "+r"(no) : "r"(a), "ri"(b), "r"(yes) : "cc");
    return no;
#elif defined(__aarch64__)
    __asm__("cmp %w1, %w2\n\tcsel %w0, %w3, %w0, lo" : "+r"(no) : "r"(a), "r"(b), "r"(yes) : "cc");
    return no;
#else
    return no ^ ((no ^ yes) & (0u - (a < b)));
#endif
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
    /* Shifts that differ by lane need AVX2. */
    return VECTOR_BYTES > 16 && size <= 4 && n >= 64 && __builtin_popcountll(mask) >= DENSE_FROM;
}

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

#if defined(GW_AVX2)
/* Eight plain loads: on most CPUs with AVX2, microcode makes the gather instruction slower. */
INLINE __m256i gather8(const uint32_t *cells, __m256i index) {
    __m128i halves[2] = {_mm256_castsi256_si128(index), _mm256_extracti128_si256(index, 1)};
    UNROLL for (int h = 0; h < 2; h++) {
        uint64_t low = (uint64_t)_mm_cvtsi128_si64(halves[h]),
                 high = (uint64_t)_mm_extract_epi64(halves[h], 1);
        halves[h] = _mm_setr_epi32((int)cells[(uint32_t)low], (int)cells[low >> 32],
                                   (int)cells[(uint32_t)high], (int)cells[high >> 32]);
    }
    return _mm256_setr_m128i(halves[0], halves[1]);
}
#endif

#if defined(GW_AVX512)
INLINE __m512i look_up_bytes(const __m512i table[4], __m512i index) {
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(index),
                                  _mm512_permutex2var_epi8(table[0], index, table[1]),
                                  _mm512_permutex2var_epi8(table[2], index, table[3]));
}
#endif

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
    const uint8_t last = (uint8_t)(c->tables - 1);
    for (; n; row++, column = 0) {
        const uint8_t *classes = c->column_classes + column;
        /* Clamping the column's class first keeps every step within a byte. */
        const int base = c->row_classes[row] - c->floor;
        const uint8_t low = (uint8_t)MAX(-base, 0), high = (uint8_t)MIN(MAX(last - base, 0), 255);
        const uint8_t offset = (uint8_t)MIN(base, last);
        size_t run = MIN(n, c->columns - column);
        for (size_t i = 0; i < run; i++) {
            const uint8_t raised = MAX(classes[i], low);
            out[i] = (uint8_t)(MIN(raised, high) + offset);
        }
        out += run;
        n -= run;
    }
}

#endif
