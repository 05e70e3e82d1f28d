/* Counting how often each token occurs under each table of an rANS stream. */
#ifndef GW_RANS_COUNTS_H
#define GW_RANS_COUNTS_H

#include "rans.h"

/* Equal neighbours would wait on each other's store, so four sets of counters take turns. */
enum { SETS = 4, SET_PADDING = 16 };
/* Tokens are counted this many at a time, so that a vector's bytes can hold the counts. */
enum { SPAN = MIN(CHUNK, 128 * VECTOR_BYTES) };
/* Comparing pays with up to this many tables, if at most one token in RARE is above 2. */
enum { COMPARED_TABLES = VECTOR_BYTES, RARE = 32 };

#define HOOKS rans_counts.h
#include "simd/hooks.h"

/* A cell is table << 8 | token. Lists those of `n` tokens, but may leave out zeros. */
INLINE size_t list_cells(const uint8_t *tables, const uint8_t *tokens, size_t n, uint32_t *cells) {
    size_t listed = 0, i = simd_list_cells(tables, tokens, n, cells, &listed);
    for (; i < n; i++) cells[listed++] = (uint32_t)tables[i] << 8 | tokens[i];
    return listed;
}

/* The classes say how many tokens each table has, and so how many zeros go with the others. */
static void deduce_zeros(const contexts *c, size_t n, uint32_t *counts) {
    uint32_t rows[256] = {0}, columns[256] = {0};
    int last = 0;
    for (size_t y = 0; y < n / c->columns; y++) rows[c->row_classes[y]]++;
    for (size_t x = 0; x < c->columns; x++) columns[c->column_classes[x]]++;
    for (int k = 0; k < 256; k++) last = MAX(last, columns[k] ? k : 0);
    for (int table = 0; table < c->tables; table++) {
        uint32_t others = 0, *own = counts + table * TOKENS;
        for (int t = 1; t < TOKENS; t++) others += own[t];
        own[0] = 0 - others;
    }
    for (int row = 0; row < 256; row++) {
        for (int k = 0; rows[row] && k <= last; k++)
            counts[MIN(MAX(row + k - c->floor, 0), c->tables - 1) * TOKENS] +=
                rows[row] * columns[k];
    }
}

typedef uint8_t byte_vector __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

INLINE uint32_t sum_of(byte_vector bytes) {
    typedef uint64_t word_vector __attribute__((vector_size(VECTOR_BYTES)));
    const word_vector words = (word_vector)bytes;
    const word_vector pairs = (words & 0x00FF00FF00FF00FF) + (words >> 8 & 0x00FF00FF00FF00FF);
    uint64_t sums = 0;
    for (int k = 0; k < VECTOR_BYTES / 8; k++) sums += pairs[k];
    return (uint32_t)(sums * 0x0001000100010001 >> 48);
}

/* A coarse grid has hardly any tokens but 0, 1 and 2, and comparing vectors with those beats
 * counting one at a time. `n` is a multiple of 64, up to SPAN. `tables` is NULL without contexts,
 * and with them zeros are left out. Gives false, and counts nothing, if many tokens are higher. */
INLINE bool count_low(const uint8_t *tokens, const uint8_t *tables, int table_count, size_t n,
                      uint32_t *counts) {
    enum { ONE = MAX_TABLES, TWO = 2 * MAX_TABLES, STEP = 64 / VECTOR_BYTES };
    byte_vector cells[SPAN / VECTOR_BYTES], zeros = {0}, ones = {0}, twos = {0};
    const size_t vectors = n / VECTOR_BYTES;
    for (size_t v = 0; v < vectors; v++) {
        const byte_vector token = ((const byte_vector *)tokens)[v];
        const byte_vector one = (byte_vector)(token == 1), two = (byte_vector)(token == 2);
        zeros -= (byte_vector)(token == 0), ones -= one, twos -= two;
        if (tables) cells[v] = ((const byte_vector *)tables)[v] | (one & ONE) | (two & TWO);
    }
    uint32_t ones_left = sum_of(ones), twos_left = sum_of(twos);
    size_t higher = n - sum_of(zeros) - ones_left - twos_left;
    if (higher > n / RARE) return false;
    for (int table = table_count - 1; tables && table && (ones_left || twos_left); table--) {
        const uint8_t one = (uint8_t)(table | ONE), two = (uint8_t)(table | TWO);
        ones = twos = (byte_vector){0};
        for (size_t v = 0; v < vectors; v += STEP) {
            UNROLL for (size_t k = 0; k < STEP; k++) {
                ones -= (byte_vector)(cells[v + k] == one);
                twos -= (byte_vector)(cells[v + k] == two);
            }
        }
        counts[table * TOKENS + 1] += sum_of(ones), ones_left -= sum_of(ones);
        counts[table * TOKENS + 2] += sum_of(twos), twos_left -= sum_of(twos);
    }
    counts[0] += tables ? 0 : sum_of(zeros), counts[1] += ones_left, counts[2] += twos_left;
    for (size_t from = 0; higher && from < n; from += 64) {
        for (uint64_t mask = tokens_at_least(tokens + from, 64, 3); mask; mask &= mask - 1) {
            const size_t i = from + (size_t)__builtin_ctzll(mask);
            counts[(tables ? tables[i] * TOKENS : 0) + tokens[i]]++, higher--;
        }
    }
    return true;
}

static void count_plain(const uint8_t *tokens, size_t n, unsigned width, uint32_t *counts,
                        size_t stride) {
    size_t i = 0;
    for (size_t run; (run = MIN(n - i, SPAN) / 64 * 64); i += run)
        if (!count_low(tokens + i, NULL, 1, run, counts)) break;
    i += simd_count(tokens + i, n - i, width, counts);
    uint32_t *sets[SETS] = {counts, counts + stride, counts + 2 * stride, counts + 3 * stride};
    for (; i + 8 <= n; i += 8) {
        UNROLL for (int k = 0; k < 8; k++) sets[k % SETS][tokens[i + k]]++;
    }
    for (; i < n; i++) counts[tokens[i]]++;
}

/* Gives whether it left any zeros out. */
static bool count_with_contexts(const uint8_t *tokens, size_t n, const contexts *c,
                                uint32_t *counts, size_t stride) {
    uint32_t *sets[SETS] = {counts, counts + stride, counts + 2 * stride, counts + 3 * stride};
    bool left_out = false;
    /* A few heavy rows must not end the comparing, nor a dense stream pay for it throughout. */
    size_t tries = c->tables <= COMPARED_TABLES ? 2 : 0;
    for (size_t i = 0; i < n; i += SPAN) {
        _Alignas(64) uint8_t tables[SPAN];
        uint32_t cells[SPAN];
        const size_t run = MIN(n - i, SPAN);
        size_t done = tries ? run / 64 * 64 : 0, j = 0;
        pick_tables(c, i, run, tables);
        if (done && !count_low(tokens + i, tables, c->tables, done, counts)) done = 0, tries--;
        tries += done > 0;
        const size_t listed = list_cells(tables + done, tokens + i + done, run - done, cells);
        for (; j + 8 <= listed; j += 8) {
            UNROLL for (int k = 0; k < 8; k++) sets[k % SETS][cells[j + k]]++;
        }
        for (; j < listed; j++) counts[cells[j]]++;
        left_out |= listed < run;
    }
    return left_out;
}

/* `counts` has room for SETS sets of tables; the first set is the result. */
static void count(const uint8_t *tokens, size_t n, unsigned width, contexts c, uint32_t *counts) {
    /* The odd stride keeps the sets out of each other's cache sets. */
    size_t size = (size_t)c.tables * TOKENS, stride = size + SET_PADDING;
    /* Few tokens would not repay clearing and adding up the other sets. */
    if (n < 2 * size) stride = 0;
    memset(counts, 0, ((SETS - 1) * stride + size) * sizeof *counts);
    if (c.tables == 1) count_plain(tokens, n, width, counts, stride);
    const bool left_out = c.tables > 1 && count_with_contexts(tokens, n, &c, counts, stride);
    for (size_t k = 0; stride && k < size; k++)
        counts[k] += counts[stride + k] + counts[2 * stride + k] + counts[3 * stride + k];
    if (left_out) deduce_zeros(&c, n, counts);
}

#endif
