/* The `none` coder: symbols of a fixed width, packed into a bit string. */
#include "bit_string.h"

#define HOOKS packing.h
#include "simd/hooks.h"

INLINE int64_t width_of(int size, const void *symbols, size_t n) {
    /* Or-ing whole words and folding them afterwards serves every size with one loop. */
    uint64_t all = 0;
    size_t words = n * size / 8;
    const uint64_t tops = ~0ull / low_bits(8 * size) << (8 * size - 1);
    for (size_t from = 0; from < words && !(all & tops); from += 256)
        for (size_t i = from, end = MIN(words, from + 256); i < end; i++)
            all |= load(8, symbols, i);
    for (int half = 32; half >= 8 * size; half /= 2) all = (all >> half) | (all & low_bits(half));
    for (size_t i = words * 8 / size; i < n; i++) all |= load(size, symbols, i);
    return bitlen(all);
}

int64_t gw_symbol_width(items_in symbols) {
    return BY_SIZE(symbols.item, width_of, symbols.data, symbols.n);
}

/* Eight one-byte symbols close up, or spread out, by pairs, then fours, then eights. */
INLINE uint64_t squeeze(uint64_t x, unsigned width) {
    x = (x & 0x00FF00FF00FF00FF) | (x & 0xFF00FF00FF00FF00) >> (8 - width);
    x = (x & 0x0000FFFF0000FFFF) | (x & 0xFFFF0000FFFF0000) >> (16 - 2 * width);
    return (x & 0xFFFFFFFF) | (x >> 32) << 4 * width;
}

INLINE uint64_t spread(uint64_t x, unsigned width) {
    uint64_t fours = low_bits(4 * width), pairs = low_bits(2 * width) * 0x100000001;
    uint64_t ones = low_bits(width) * 0x1000100010001;
    x = (x & fours) | (x >> 4 * width & fours) << 32;
    x = (x & pairs) | (x >> 2 * width & pairs) << 16;
    return (x & ones) | (x >> width & ones) << 8;
}

INLINE int64_t pack(int size, const void *symbols, size_t n, unsigned width, bit_writer w) {
    size_t i = size == 1 ? simd_pack(symbols, n, width, &w) : 0;
    for (; size == 1 && i + 8 <= n && w.at + 8 <= w.size; i += 8, w.at += width)
        store(8, w.data + w.at, 0, squeeze(load(8, symbols, i / 8), width));
    for (; i < n; i++) write_bits(&w, load(size, symbols, i), width);
    return bytes_written(&w);
}

int64_t gw_pack(items_in symbols, size_t width, bytes_out out) {
    REQUIRE(width <= 8 * symbols.item);
    bit_writer w = {.data = out.data, .size = out.n};
    return BY_SIZE(symbols.item, pack, symbols.data, symbols.n, (unsigned)width, w);
}

INLINE int64_t unpack(int size, bit_reader r, unsigned width, void *symbols, size_t n) {
    size_t i = 0;
    for (; size == 1 && i + 8 <= n && r.at / 8 + 8 <= r.size; i += 8, r.at += 8 * width)
        store(8, symbols, i / 8, spread(load(8, r.data + r.at / 8, 0), width));
    for (; i < n; i++) store(size, symbols, i, read_bits(&r, width));
    return used_up(&r) ? 0 : GW_BITS;
}

int64_t gw_unpack(bytes_in data, size_t width, items_out symbols) {
    REQUIRE(width <= 8 * symbols.item);
    bit_reader r = {data.data, data.n, 0};
    return BY_SIZE(symbols.item, unpack, r, (unsigned)width, symbols.data, symbols.n);
}
