/* What the rANS encoder and decoder share.
 *
 * Tables are looked up in registers, which with contexts hold only the first few tokens of each.
 * Any other token is a miss, and is looked up in memory.
 */

typedef struct {
    /* The four bytes of 256 cells: those of the first 2^token_bits tokens of each table. */
    _Alignas(64) uint8_t planes[4][TOKENS];
    unsigned token_bits;
    /* Whether the tokens that occur differ in their low six bits, so that 64 cells serve. */
    bool folded;
} simd_encoder_tables;

enum { SEARCHED_TOKENS = 8 };

typedef struct {
    /* Cumulative frequencies as search_rounds looks them up, 32 to a row. */
    _Alignas(64) uint16_t edges[SEARCHED_TOKENS + 4][32];
    /* The token at each leaf of the binary search, and the number of its steps. */
    _Alignas(64) uint8_t leaves[TOKENS];
    unsigned depth;
    size_t misses;
} simd_decoder_tables;

INLINE size_t simd_tokens_at_least(const uint8_t *tokens, size_t n, unsigned least,
                                   uint64_t *mask) {
    __mmask64 present = low_bits((unsigned)n);
    *mask = _mm512_mask_cmpge_epu8_mask(present, _mm512_maskz_loadu_epi8(present, tokens),
                                        _mm512_set1_epi8((char)least));
    return n;
}

INLINE __m512i look_up_bytes(const __m512i table[4], __m512i index) {
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(index),
                                  _mm512_permutex2var_epi8(table[0], index, table[1]),
                                  _mm512_permutex2var_epi8(table[2], index, table[3]));
}
