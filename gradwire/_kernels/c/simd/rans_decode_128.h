/* The hooks of rans_decode.c for SSE2 and NEON, whose own files give gather, high_product and
 * lane_mask.
 *
 * A state is kept as two halves, so that a vector holds eight lanes and every product is of 16-bit
 * integers. Few lanes need a word in any one round, so a plain loop deals those out.
 */

#define ZIP_LOW_16(a, b) SHUFFLE(u16x8, a, b, 0, 8, 1, 9, 2, 10, 3, 11)
#define ZIP_HIGH_16(a, b) SHUFFLE(u16x8, a, b, 4, 12, 5, 13, 6, 14, 7, 15)

/* Where the cells of eight lanes are. */
INLINE void find_places(u16x8 low, const uint8_t *tables, const unsigned resolution,
                        uint32_t places[8]) {
    const u16x8 slot = low << (16 - resolution);
    const u64x2 bytes = {tables ? load(8, tables, 0) : 0};
    const u8x16 which =
        SHUFFLE(u8x16, bytes, (u8x16){0}, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    ((u32x4 *)places)[0] = (u32x4)ZIP_LOW_16(slot, which) >> (16 - resolution);
    ((u32x4 *)places)[1] = (u32x4)ZIP_HIGH_16(slot, which) >> (16 - resolution);
}

/* Takes a token out of eight states, which may then need a word. Gives all ones for those. */
INLINE u16x8 pop8(uint16_t *low, uint16_t *high, halves cell, const unsigned resolution) {
    const halves x = {*(u16x8 *)low, *(u16x8 *)high};
    const u16x8 freq = (cell.high >> 4) + 1, rest = cell.low >> 8 | (cell.high & 15) << 8;
    const u16x8 q = x.low >> resolution | x.high << (16 - resolution);
    const u16x8 product = freq * q, sum = product + rest;
    /* `rest` is small, so the sum carries just when its top bit goes out. */
    const u16x8 above =
        high_product(freq, q) + freq * (x.high >> resolution) + ((product & ~sum) >> 15);
    *(u16x8 *)low = sum;
    *(u16x8 *)high = above;
    return (u16x8)(above == 0);
}

INLINE void vector_rounds(const unsigned lanes, decoder *d, const uint8_t *tables, size_t n,
                          uint8_t *tokens) {
    const unsigned resolution = d->resolution;
    const uint8_t *words = d->words;
    const uint32_t *cells = d->cells;
    _Alignas(16) uint16_t low[MAX_LANES], high[MAX_LANES];
    _Alignas(16) uint32_t places[MAX_LANES];
    for (unsigned lane = 0; lane < lanes; lane++)
        low[lane] = (uint16_t)d->states[lane], high[lane] = (uint16_t)(d->states[lane] >> 16);
    const size_t group = MIN(lanes, 64); /* the lanes of one mask */
    for (size_t i = 0; i < n; i += lanes) {
        uint64_t needs[MAX_LANES / 64] = {0};
        UNROLL for (size_t at = 0; at < lanes; at += 8) find_places(
            *(u16x8 *)(low + at), tables ? tables + i + at : NULL, resolution, places + at);
        /* Loading the places is quicker than taking them out of vectors. */
        __asm__("" : "+m"(places));
        for (size_t from = 0; from < lanes; from += group) {
            uint64_t need = 0;
            for (size_t at = from; at < from + group; at += 16) {
                const halves first = gather(cells, places + at);
                const halves second = lanes > 8 ? gather(cells, places + at + 8) : first;
                const u8x16 found = SHUFFLE(u8x16, first.low, second.low, 0, 2, 4, 6, 8, 10, 12, 14,
                                            16, 18, 20, 22, 24, 26, 28, 30);
                memcpy(tokens + i + at, &found, lanes > 8 ? 16 : 8);
                const u16x8 front = pop8(low + at, high + at, first, resolution);
                const u16x8 back =
                    lanes > 8 ? pop8(low + at + 8, high + at + 8, second, resolution) : (u16x8){0};
                need |= (uint64_t)lane_mask(front, back) << at % 64;
            }
            needs[from / 64] = need;
        }
        for (size_t from = 0; from < lanes; from += 64) {
            for (uint64_t need = needs[from / 64]; need; need &= need - 1, words += 2) {
                const size_t lane = from + (size_t)__builtin_ctzll(need);
                high[lane] = low[lane];
                low[lane] = (uint16_t)load(2, words, 0);
            }
        }
    }
    for (unsigned lane = 0; lane < lanes; lane++)
        d->states[lane] = low[lane] | (uint32_t)high[lane] << 16;
    d->words = words;
}

INLINE void simd_prepare(decoder *d, const table *tables, int count) {}

INLINE bool simd_rounds(unsigned lanes, decoder *d, const uint8_t *tables, size_t n,
                        uint8_t *tokens) {
    if (lanes < 8 || !d->resolution) return false;
    if (lanes == 8) vector_rounds(8, d, tables, n, tokens);
    if (lanes == 16) vector_rounds(16, d, tables, n, tokens);
    if (lanes == 32) vector_rounds(32, d, tables, n, tokens);
    if (lanes == 64) vector_rounds(64, d, tables, n, tokens);
    if (lanes == 128) vector_rounds(128, d, tables, n, tokens);
    return true;
}
