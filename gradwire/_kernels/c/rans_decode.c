/* The rANS decoder. A cell of its table, one for each slot, is
 * token | (slot - cumulative frequency) << 8 | (frequency - 1) << 20.
 * The minus one lets a lone token own all 4096 slots.
 */
#include "rans.h"

/* A chunk reads at most one word a symbol, and a vector load looks this much further. */
enum { LOOKAHEAD = 16, EARLY_TOKENS = 8 };

typedef struct {
    uint32_t states[MAX_LANES];
    const uint32_t *cells;
    const uint8_t *words;
    unsigned lanes, resolution;
#if defined(GW_AVX512)
    /* Cumulative frequencies as search_avx512 looks them up, 32 to a row. */
    _Alignas(64) uint16_t edges[EARLY_TOKENS + 4][32];
    _Alignas(64) uint8_t leaves[TOKENS];
    unsigned depth;
    size_t late;
#endif
} decoder;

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

/* Each rounds_* decodes whole rounds of `n` symbols; `tables` is NULL without contexts. */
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

#if defined(GW_AVX2) && !defined(GW_AVX512)
INLINE void rounds_avx2(const unsigned vectors, decoder *d, const uint8_t *tables, size_t n,
                        uint8_t *tokens) {
    __m256i states[MAX_LANES / 8];
    const uint8_t *words = d->words;
    const uint32_t *cells = d->cells;
    const __m256i shift = _mm256_set1_epi32((int)d->resolution);
    const __m256i slots = _mm256_set1_epi32((1 << d->resolution) - 1);
    memcpy(states, d->states, 32 * vectors);
    for (size_t i = 0; i < n; i += 8 * vectors) {
        for (unsigned v = 0; v < vectors; v++) {
            __m256i x = states[v], index = _mm256_and_si256(x, slots);
            if (tables) {
                __m128i bytes = _mm_loadl_epi64((const void *)(tables + i + 8 * v));
                index =
                    _mm256_or_si256(index, _mm256_sllv_epi32(_mm256_cvtepu8_epi32(bytes), shift));
            }
            __m256i cell = gather8(cells, index);
            __m256i q = _mm256_srlv_epi32(x, shift);
            __m256i r = _mm256_and_si256(_mm256_srli_epi32(cell, 8), _mm256_set1_epi32(4095));
            x = _mm256_add_epi32(_mm256_mullo_epi32(q, _mm256_srli_epi32(cell, 20)),
                                 _mm256_add_epi32(q, r));
            __m256i need = _mm256_cmpeq_epi32(_mm256_srli_epi32(x, 16), _mm256_setzero_si256());
            unsigned mask = (unsigned)_mm256_movemask_ps(_mm256_castsi256_ps(need));
            __m256i next = _mm256_permutevar8x32_epi32(
                _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)words)),
                _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)gw_bit_ranks[mask])));
            states[v] =
                _mm256_blendv_epi8(x, _mm256_or_si256(_mm256_slli_epi32(x, 16), next), need);
            words += 2 * __builtin_popcount(mask);
            __m256i low = _mm256_shuffle_epi8(cell, _mm256_set1_epi32(0x0C080400));
            _mm_storel_epi64(
                (void *)(tokens + i + 8 * v),
                _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
        }
    }
    memcpy(d->states, states, 32 * vectors);
    d->words = words;
}
#endif

#if defined(GW_AVX512)
INLINE __m512i refill(__m512i x, const uint8_t **words) {
    __mmask16 need = _mm512_cmplt_epu32_mask(x, _mm512_set1_epi32(STATE_FLOOR));
    __m512i next = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)*words));
    *words += 2 * __builtin_popcount(need);
    return _mm512_mask_or_epi32(x, need, _mm512_slli_epi32(x, 16),
                                _mm512_maskz_expand_epi32(need, next));
}

/* With one table, row k holds step k of a binary search among the tokens that occur; the last two
 * steps need 2 and 4 rows. With contexts, row k holds where token k + 1 begins in each table. */
static void fill_edges(decoder *d, const table *tables, int count) {
    memset(d->edges, 0, sizeof d->edges);
    memset(d->leaves, 0, sizeof d->leaves);
    d->depth = 0;
    d->late = 0;
    if (count > 1) {
        for (const table *t = tables; t < tables + count; t++) {
            for (unsigned k = 0, sum = 0; k < EARLY_TOKENS; k++) {
                sum += k >= t->first && k <= t->last ? t->freq[k] : 0;
                d->edges[k][t - tables] = (uint16_t)(sum << (d->resolution - t->resolution));
            }
        }
        return;
    }
    unsigned present = 0;
    for (unsigned token = tables->first; token <= tables->last; token++)
        if (tables->freq[token]) d->leaves[present++] = (uint8_t)token;
    d->depth = bitlen(present - 1);
    for (unsigned k = 1, sum = 0; k < 1u << d->depth; k++) {
        const unsigned low = (unsigned)__builtin_ctz(k), step = d->depth - 1 - low,
                       node = k >> (low + 1);
        sum += k <= present ? tables->freq[d->leaves[k - 1]] : 0;
        d->edges[step + (step == 7) + node / 32][node % 32] = (uint16_t)sum;
    }
}

/* Finds tokens by searching in registers, 32 lanes at a time, which is several times faster than
 * gathering on CPUs whose microcode guards gathers. Two vectors of states share one of 16-bit
 * slots: the first has its even places and the second its odd ones. */
INLINE void search_avx512(const unsigned pairs, decoder *d, const uint8_t *tables, size_t n,
                          uint8_t *tokens) {
    __m512i states[MAX_LANES / 16];
    const uint8_t *words = d->words;
    const unsigned depth = d->depth;
    const __m512i *edges = (const __m512i *)d->edges, one = _mm512_set1_epi16(1);
    const __m512i shift = _mm512_set1_epi32((int)d->resolution), half = _mm512_set1_epi32(0xFFFF);
    const __m512i total = _mm512_set1_epi16((short)(1 << d->resolution));
    _Alignas(64) uint8_t to_lanes[64] = {0}, to_places[64] = {0};
    for (int i = 0; i < 32; i++) {
        to_lanes[i] = (uint8_t)(i % 16 * 4 + i / 16 * 2);
        to_places[to_lanes[i]] = (uint8_t)i;
    }
    const __m512i lane_order = _mm512_load_si512(to_lanes),
                  place_order = _mm512_load_si512(to_places);
    for (unsigned v = 0; v < 2 * pairs; v++) states[v] = _mm512_loadu_si512(d->states + 16 * v);
    for (size_t i = 0; i < n; i += 32 * pairs) {
        __m512i slot[MAX_LANES / 32], token[MAX_LANES / 32], low[MAX_LANES / 32],
            high[MAX_LANES / 32];
        UNROLL for (unsigned p = 0; p < pairs; p++) {
            slot[p] = _mm512_mask_blend_epi16(0xAAAAAAAA, states[2 * p],
                                              _mm512_slli_epi32(states[2 * p + 1], 16));
            slot[p] = _mm512_and_si512(slot[p], _mm512_sub_epi16(total, one));
            token[p] = low[p] = _mm512_setzero_si512();
            high[p] = total;
        }
        UNROLL for (unsigned step = 0; step < 8; step++) {
            if (tables || step >= depth) break;
            UNROLL for (unsigned p = 0; p < pairs; p++) {
                __m512i edge = step < 6 ? _mm512_permutexvar_epi16(token[p], edges[step])
                               : step == 6
                                   ? _mm512_permutex2var_epi16(edges[6], token[p], edges[7])
                                   : _mm512_mask_blend_epi16(
                                         _mm512_test_epi16_mask(token[p], _mm512_set1_epi16(64)),
                                         _mm512_permutex2var_epi16(edges[8], token[p], edges[9]),
                                         _mm512_permutex2var_epi16(edges[10], token[p], edges[11]));
                __mmask32 below = _mm512_cmplt_epu16_mask(slot[p], edge);
                high[p] = _mm512_mask_mov_epi16(high[p], below, edge);
                low[p] = _mm512_mask_mov_epi16(edge, below, low[p]);
                token[p] = _mm512_add_epi16(token[p], token[p]);
                token[p] = _mm512_mask_mov_epi16(_mm512_or_si512(token[p], one), below, token[p]);
            }
        }
        UNROLL for (unsigned p = 0; tables && p < pairs; p++) {
            __m512i which =
                _mm512_castsi256_si512(_mm256_loadu_si256((const void *)(tables + i + 32 * p)));
            which = _mm512_maskz_permutexvar_epi8(0x5555555555555555, place_order, which);
            /* The edges do not depend on the state, so only the choices among them wait for it. */
            __m512i edge[EARLY_TOKENS];
            UNROLL for (unsigned k = 0; k < EARLY_TOKENS; k++) edge[k] =
                _mm512_permutexvar_epi16(which, edges[k]);
            high[p] = edge[EARLY_TOKENS - 1];
            const __mmask32 reached = _mm512_cmpge_epu16_mask(slot[p], high[p]);
            UNROLL for (unsigned span = EARLY_TOKENS / 2; span; span /= 2) {
                const __mmask32 above = _mm512_cmpge_epu16_mask(slot[p], edge[span - 1]);
                low[p] = _mm512_mask_mov_epi16(low[p], above, edge[span - 1]);
                high[p] = _mm512_mask_mov_epi16(edge[span - 1], above, high[p]);
                token[p] = _mm512_mask_add_epi16(token[p], above, token[p],
                                                 _mm512_set1_epi16((short)span));
                UNROLL for (unsigned k = 0; k + 1 < span; k++) edge[k] =
                    _mm512_mask_mov_epi16(edge[k], above, edge[span + k]);
            }
            if (LIKELY(!reached)) continue;
            uint16_t slots[32], owners[32];
            _mm512_storeu_si512(slots, slot[p]);
            _mm512_storeu_si512(owners, which);
            for (uint32_t late = reached; late; late &= late - 1, d->late++) {
                const unsigned at = (unsigned)__builtin_ctz(late);
                const uint32_t cell = d->cells[(size_t)owners[at] << d->resolution | slots[at]];
                const uint32_t start = slots[at] - (cell >> 8 & 4095);
                token[p] = _mm512_mask_set1_epi16(token[p], 1u << at, (uint8_t)cell);
                low[p] = _mm512_mask_set1_epi16(low[p], 1u << at, (short)start);
                high[p] =
                    _mm512_mask_set1_epi16(high[p], 1u << at, (short)(start + (cell >> 20) + 1));
            }
        }
        UNROLL for (unsigned p = 0; p < pairs; p++) {
            __m512i freq = _mm512_sub_epi16(high[p], low[p]),
                    rest = _mm512_sub_epi16(slot[p], low[p]);
            UNROLL for (unsigned v = 2 * p; v < 2 * p + 2; v++) {
                __m512i f = v % 2 ? _mm512_srli_epi32(freq, 16) : _mm512_and_si512(freq, half);
                __m512i r = v % 2 ? _mm512_srli_epi32(rest, 16) : _mm512_and_si512(rest, half);
                __m512i x = _mm512_mullo_epi32(_mm512_srlv_epi32(states[v], shift), f);
                states[v] = refill(_mm512_add_epi32(x, r), &words);
            }
            __m256i bytes = _mm512_castsi512_si256(_mm512_permutexvar_epi8(lane_order, token[p]));
            _mm256_storeu_si256((void *)(tokens + i + 32 * p), bytes);
        }
    }
    const __m512i *leaves = (const __m512i *)d->leaves;
    for (size_t i = 0; !tables && i < n; i += 64) {
        const __mmask64 present = low_bits((unsigned)MIN(n - i, 64));
        __m512i leaf = _mm512_maskz_loadu_epi8(present, tokens + i);
        _mm512_mask_storeu_epi8(tokens + i, present, look_up_bytes(leaves, leaf));
    }
    for (unsigned v = 0; v < 2 * pairs; v++) _mm512_storeu_si512(d->states + 16 * v, states[v]);
    d->words = words;
}

INLINE void rounds_avx512(const unsigned vectors, decoder *d, const uint8_t *tables, size_t n,
                          uint8_t *tokens) {
    __m512i states[MAX_LANES / 16];
    const uint8_t *words = d->words;
    const uint32_t *cells = d->cells;
    const __m512i shift = _mm512_set1_epi32((int)d->resolution);
    const __m512i slots = _mm512_set1_epi32((1 << d->resolution) - 1);
    for (unsigned v = 0; v < vectors; v++) states[v] = _mm512_loadu_si512(d->states + 16 * v);
    for (size_t i = 0; i < n; i += 16 * vectors) {
        UNROLL for (unsigned v = 0; v < vectors; v++) {
            __m512i x = states[v], index = _mm512_and_si512(x, slots);
            if (tables) {
                __m128i bytes = _mm_loadu_si128((const void *)(tables + i + 16 * v));
                index =
                    _mm512_or_si512(index, _mm512_sllv_epi32(_mm512_cvtepu8_epi32(bytes), shift));
            }
            __m512i cell = _mm512_i32gather_epi32(index, cells, 4);
            __m512i q = _mm512_srlv_epi32(x, shift);
            __m512i r = _mm512_and_si512(_mm512_srli_epi32(cell, 8), _mm512_set1_epi32(4095));
            x = _mm512_add_epi32(_mm512_mullo_epi32(q, _mm512_srli_epi32(cell, 20)),
                                 _mm512_add_epi32(q, r));
            states[v] = refill(x, &words);
            _mm_storeu_si128((void *)(tokens + i + 16 * v), _mm512_cvtepi32_epi8(cell));
        }
    }
    for (unsigned v = 0; v < vectors; v++) _mm512_storeu_si512(d->states + 16 * v, states[v]);
    d->words = words;
}
#endif

INLINE void rounds(decoder *d, const uint8_t *tables, size_t n, uint8_t *tokens) {
    const unsigned lanes = d->lanes;
    if (lanes == 1) rounds_scalar(1, d, tables, n, tokens);
    if (lanes == 2) rounds_scalar(2, d, tables, n, tokens);
    if (lanes == 4) rounds_scalar(4, d, tables, n, tokens);
    if (lanes == 8) rounds_scalar(8, d, tables, n, tokens);
#if defined(GW_AVX512)
    if (lanes == 16) rounds_avx512(1, d, tables, n, tokens);
    /* Where late tokens have been common, gathering wins; the search gets another try in a while.
     */
    if (lanes == 32 && d->depth > 5) {
        /* So few lanes would wait for each step of the search. */
        rounds_avx512(2, d, tables, n, tokens);
    } else if (lanes >= 32 && d->late > CHUNK / 16) {
        if (lanes == 32) rounds_avx512(2, d, tables, n, tokens);
        if (lanes >= 64) rounds_avx512(lanes / 16, d, tables, n, tokens);
        d->late -= CHUNK / 128;
    } else if (lanes >= 32) {
        d->late = 0;
        if (lanes == 32) search_avx512(1, d, tables, n, tokens);
        if (lanes == 64) search_avx512(2, d, tables, n, tokens);
        if (lanes == 128) search_avx512(4, d, tables, n, tokens);
    }
#elif defined(GW_AVX2)
    if (lanes > 8) rounds_avx2(lanes / 8, d, tables, n, tokens);
#else
    if (lanes > 8) rounds_scalar(lanes, d, tables, n, tokens);
#endif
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

/* Most tokens are their symbols, so all are copied and the few with extra bits are then mended. */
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

/* rans_decode(side, states and words, lanes, width, mantissa, shift,
 *             row classes, column classes, tables, floor, scratch, symbols)
 * With more than one table, `scratch` has 4096 cells for each. */
KERNEL(rans_decode) {
    size_t lanes = a[2].i, n = a[11].n, item = a[11].item;
    contexts c;
    REQUIRE(lanes && lanes <= MAX_LANES && !(lanes & (lanes - 1)));
    REQUIRE(bytes_of(a[1]) >= 4 * lanes && bytes_of(a[1]) % 2 == 0);
    REQUIRE(a[3].i <= 8 * item && item <= 8 && a[4].i <= 7 && a[5].i <= a[3].i);
    REQUIRE(read_contexts(a + 6, n, &c));
    REQUIRE(c.tables == 1 || (a[10].item == 4 && a[10].n >= a[8].i << MAX_RESOLUTION));
    token_form form = {(unsigned)a[4].i, (unsigned)a[5].i};
    bit_reader side = {a[0].data, bytes_of(a[0]), 0};

    uint32_t one_table[1 << MAX_RESOLUTION], *cells = c.tables == 1 ? one_table : a[10].data;
    decoder d;
    d.cells = cells;
    d.words = (const uint8_t *)a[1].data + 4 * lanes;
    d.lanes = (unsigned)lanes;
    d.resolution = 0;
    table read[MAX_TABLES];
    read[0].first = read[0].last = 0;
    bool any_extra = false;
    for (int t = 0; t < c.tables; t++) {
        int status = read_table(&side, form, (unsigned)a[3].i, read + t);
        if (status) return status;
        d.resolution = MAX(d.resolution, read[t].resolution);
        any_extra |= read[t].last >= first_with_extra(form);
    }
    for (int t = 0; t < c.tables; t++)
        fill_cells(read + t, d.resolution, cells + (t << d.resolution));
#if defined(GW_AVX512)
    if (lanes >= 32) fill_edges(&d, read, c.tables);
#endif
    memcpy(d.states, a[1].data, 4 * lanes);
    for (size_t lane = 0; lane < lanes; lane++)
        if (d.states[lane] < STATE_FLOOR) return GW_RANS_STATE;

    /* The inner loops check no bounds: the last words move to a buffer with a chunk to spare. */
    uint8_t tail[4 * (CHUNK + LOOKAHEAD)];
    const uint8_t *end = (const uint8_t *)a[1].data + bytes_of(a[1]);
    const size_t reach = 2 * (MIN(n, CHUNK) + LOOKAHEAD);
    bool in_tail = false;
    for (size_t from = 0; from < n; from += CHUNK) {
        uint8_t tables[CHUNK], tokens[CHUNK];
        size_t run = MIN(n - from, CHUNK), left = (size_t)(end - d.words);
        if (!in_tail && left < reach) {
            memcpy(tail, d.words, left);
            memset(tail + left, 0, reach);
            d.words = tail;
            end = tail + left;
            in_tail = true;
        }
        if (c.tables > 1) pick_tables(&c, from, run, tables);
        if (c.tables == 1 && read[0].first == read[0].last) {
            memset(tokens, (int)read[0].last, run);
        } else {
            decode_tokens(&d, c.tables > 1 ? tables : NULL, run, tokens);
        }
        if (d.words > end) return GW_RANS_WORDS;
        uint8_t *symbols = (uint8_t *)a[11].data + from * item;
        REQUIRE(!BY_SIZE(item, expand, tokens, run, form, any_extra, &side, symbols));
    }
    if (d.words != end) return GW_RANS_WORDS;
    for (size_t lane = 0; lane < lanes; lane++)
        if (d.states[lane] != STATE_FLOOR) return GW_RANS_STATE;
    return used_up(&side) ? 0 : GW_BITS;
}
