/* The rANS encoder. It walks the symbols backwards and fills its buffer from the end, so that the
 * decoder reads forwards. A cell of its table is frequency | cumulative frequency << 16.
 */
#include "rans.h"

/* Below this the quotient of a state and a frequency is too long for a float to estimate. */
enum { VECTOR_RESOLUTION = 10 };

typedef struct {
    uint32_t states[MAX_LANES];
    uint32_t cells[MAX_TABLES * TOKENS];
    uint16_t *words;
    unsigned lanes, resolution;
#if defined(GW_AVX512)
    /* The bytes of 256 cells, for lookups by permutation: the first 2^early tokens of each table.
     */
    _Alignas(64) uint8_t planes[4][TOKENS];
    unsigned early;
    /* Whether the tokens that occur differ in their low six bits, so that 64 cells serve. */
    bool folded;
#endif
} encoder;

/* The cell of each of `n` tokens. `tables` is NULL without contexts. */
INLINE void look_up(const encoder *e, const uint8_t *tokens, const uint8_t *tables, size_t n,
                    uint32_t *restrict cells) {
    size_t i = 0;
#if defined(GW_AVX512)
    /* Unpacking works within quarters of a vector, so the tokens are first dealt out to match. */
    const __m512i deal = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    for (; i + 64 <= n; i += 64) {
        __m512i index = _mm512_loadu_si512(tokens + i), bytes[4];
        uint64_t late = 0;
        if (tables) {
            late = _mm512_cmpge_epu8_mask(index, _mm512_set1_epi8((char)(1 << e->early)));
            index = _mm512_add_epi8(
                index, _mm512_slli_epi16(_mm512_loadu_si512(tables + i), (int)e->early));
        }
        index = _mm512_permutexvar_epi32(deal, index);
        UNROLL for (int k = 0; k < 4; k++) bytes[k] =
            e->folded ? _mm512_permutexvar_epi8(index, _mm512_load_si512(e->planes[k]))
                      : look_up_bytes((const __m512i *)e->planes[k], index);
        __m512i freq = _mm512_unpacklo_epi8(bytes[0], bytes[1]),
                sum = _mm512_unpacklo_epi8(bytes[2], bytes[3]);
        _mm512_storeu_si512(cells + i, _mm512_unpacklo_epi16(freq, sum));
        _mm512_storeu_si512(cells + i + 16, _mm512_unpackhi_epi16(freq, sum));
        freq = _mm512_unpackhi_epi8(bytes[0], bytes[1]),
        sum = _mm512_unpackhi_epi8(bytes[2], bytes[3]);
        _mm512_storeu_si512(cells + i + 32, _mm512_unpacklo_epi16(freq, sum));
        _mm512_storeu_si512(cells + i + 48, _mm512_unpackhi_epi16(freq, sum));
        for (; late; late &= late - 1) {
            size_t at = i + (size_t)__builtin_ctzll(late);
            cells[at] = e->cells[tables[at] * TOKENS + tokens[at]];
        }
    }
#endif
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

/* Each rounds_* codes whole rounds of `n` symbols, given their cells. */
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

#if defined(GW_AVX2) && !defined(GW_AVX512)
INLINE void rounds_avx2(const unsigned vectors, encoder *e, const uint32_t *cells, size_t n) {
    __m256i states[MAX_LANES / 8];
    uint16_t *words = e->words;
    const __m256i up = _mm256_set1_epi32((int)e->resolution), low = _mm256_set1_epi32(0xFFFF);
    const __m256i down = _mm256_set1_epi32(32 - (int)e->resolution);
    memcpy(states, e->states, 32 * vectors);
    for (size_t i = n; i; i -= 8 * vectors) {
        for (unsigned v = vectors; v--;) {
            size_t at = i - 8 * (vectors - v);
            __m256i x = states[v];
            __m256i cell = _mm256_loadu_si256((const void *)(cells + at));
            __m256i freq = _mm256_and_si256(cell, low);
            __m256i keep = _mm256_cmpgt_epi32(freq, _mm256_srlv_epi32(x, down));
            unsigned emit = 255 ^ (unsigned)_mm256_movemask_ps(_mm256_castsi256_ps(keep));
            __m256i halves = _mm256_and_si256(x, low);
            __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128(halves),
                                              _mm256_extracti128_si256(halves, 1));
            __m128i order = _mm_loadu_si128((const void *)gw_words_to_top[emit]);
            _mm_storeu_si128((void *)(words - 8), _mm_shuffle_epi8(packed, order));
            words -= __builtin_popcount(emit);
            x = _mm256_blendv_epi8(_mm256_srli_epi32(x, 16), x, keep);
            /* AVX2 converts only signed integers, hence x / 2 times 2 / freq. */
            __m256 inverse = _mm256_div_ps(_mm256_set1_ps(2), _mm256_cvtepi32_ps(freq));
            __m256 half = _mm256_cvtepi32_ps(_mm256_srli_epi32(x, 1));
            __m256i q = _mm256_cvtps_epi32(_mm256_mul_ps(half, inverse));
            __m256i r = _mm256_sub_epi32(x, _mm256_mullo_epi32(q, freq));
            __m256i over = _mm256_srai_epi32(r, 31);
            __m256i fits = _mm256_cmpgt_epi32(freq, r);
            q = _mm256_add_epi32(_mm256_add_epi32(q, over),
                                 _mm256_andnot_si256(fits, _mm256_set1_epi32(1)));
            r = _mm256_add_epi32(r, _mm256_and_si256(over, freq));
            r = _mm256_sub_epi32(r, _mm256_andnot_si256(fits, freq));
            r = _mm256_add_epi32(r, _mm256_srli_epi32(cell, 16));
            states[v] = _mm256_add_epi32(_mm256_sllv_epi32(q, up), r);
        }
    }
    memcpy(e->states, states, 32 * vectors);
    e->words = words;
}
#endif

#if defined(GW_AVX512)
INLINE void rounds_avx512(const unsigned vectors, encoder *e, const uint32_t *cells, size_t n) {
    static const uint16_t low_halves[48] = {[17] = 2, 4,  6,  8,  10, 12, 14, 16,
                                            18,       20, 22, 24, 26, 28, 30};
    __m512i states[MAX_LANES / 16];
    uint16_t *words = e->words;
    const __m512i down = _mm512_set1_epi32(32 - (int)e->resolution);
    const __m512i up = _mm512_set1_epi32((int)e->resolution);
    const __m512i slots = _mm512_set1_epi32(1 << e->resolution);
    /* Few lanes wait on their states, which an inverse need not. Its extra rounding is harmless
     * once quotients are below 2^21. */
    const bool by_inverse = vectors <= 4 && e->resolution > VECTOR_RESOLUTION;
    for (unsigned v = 0; v < vectors; v++) states[v] = _mm512_loadu_si512(e->states + 16 * v);
    for (size_t i = n; i; i -= 16 * vectors) {
        UNROLL for (unsigned v = vectors; v--;) {
            size_t at = i - 16 * (vectors - v);
            __m512i x = states[v];
            __m512i cell = _mm512_loadu_si512(cells + at);
            __m512i freq = _mm512_and_si512(cell, _mm512_set1_epi32(0xFFFF));
            __mmask16 emit = _mm512_cmpge_epu32_mask(_mm512_srlv_epi32(x, down), freq);
            unsigned count = (unsigned)__builtin_popcount(emit);
            words -= count;
            /* One permutation narrows the words and moves them to the top of the store. */
            __m512i order = _mm512_loadu_si512(low_halves + count);
            __m512i top = _mm512_permutexvar_epi16(order, _mm512_maskz_compress_epi32(emit, x));
            _mm256_storeu_si256((void *)(words + count - 16), _mm512_castsi512_si256(top));
            x = _mm512_mask_srli_epi32(x, emit, x, 16);
            /* Every rounding is down, so the quotient is right or one short. */
            enum { TOWARD_ZERO = _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC };
            const __m512 state = _mm512_cvt_roundepu32_ps(x, TOWARD_ZERO);
            const __m512 divisor = _mm512_cvtepi32_ps(freq);
            __m512 ratio;
            if (by_inverse) {
                ratio = _mm512_div_round_ps(_mm512_set1_ps(1), divisor, TOWARD_ZERO);
                ratio = _mm512_mul_round_ps(state, ratio, TOWARD_ZERO);
            } else {
                ratio = _mm512_div_round_ps(state, divisor, TOWARD_ZERO);
            }
            __m512i q = _mm512_cvttps_epi32(ratio), gap = _mm512_sub_epi32(slots, freq);
            /* The remainder is below twice the frequency, so the quicker 16-bit product serves. */
            __m512i r = _mm512_maskz_sub_epi16(0x55555555, x, _mm512_mullo_epi16(q, freq));
            x = _mm512_add_epi32(_mm512_sllv_epi32(q, up), _mm512_srli_epi32(cell, 16));
            x = _mm512_add_epi32(x, r);
            states[v] = _mm512_mask_add_epi32(x, _mm512_cmpge_epu32_mask(r, freq), x, gap);
        }
    }
    for (unsigned v = 0; v < vectors; v++) _mm512_storeu_si512(e->states + 16 * v, states[v]);
    e->words = words;
}
#endif

INLINE void rounds(encoder *e, const uint32_t *cells, size_t n) {
    const unsigned lanes = e->lanes;
#if defined(GW_AVX512)
    if (e->resolution >= VECTOR_RESOLUTION && lanes >= 16) {
        if (lanes == 16) rounds_avx512(1, e, cells, n);
        if (lanes == 32) rounds_avx512(2, e, cells, n);
        if (lanes == 64) rounds_avx512(4, e, cells, n);
        if (lanes == 128) rounds_avx512(8, e, cells, n);
        return;
    }
#endif
#if defined(GW_AVX2) && !defined(GW_AVX512)
    if (e->resolution >= VECTOR_RESOLUTION && lanes >= 16) {
        rounds_avx2(lanes / 8, e, cells, n);
        return;
    }
#endif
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
    REQUIRE(a[8].item == 2 && a[8].n >= n + 2 * lanes + 16);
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
#if defined(GW_AVX512)
    e.early = 8 - bitlen((unsigned)c.tables - 1);
    for (unsigned i = 0; n >= 64 && i < TOKENS; i++) {
        unsigned table = MIN(i >> e.early, (unsigned)c.tables - 1);
        uint32_t cell = e.cells[table * TOKENS + (i & ((1u << e.early) - 1))];
        for (int k = 0; k < 4; k++) e.planes[k][i] = (uint8_t)(cell >> 8 * k);
    }
    uint64_t taken = 0;
    e.folded = c.tables == 1 && n >= CHUNK;
    for (unsigned t = 0; e.folded && t < TOKENS; t++) {
        e.folded = !freq[t] || !(taken >> t % 64 & 1);
        taken |= (uint64_t)(freq[t] != 0) << t % 64;
    }
    for (unsigned t = 64; e.folded && t < TOKENS; t++)
        for (int k = 0; freq[t] && k < 4; k++) e.planes[k][t % 64] = e.planes[k][t];
#endif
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
