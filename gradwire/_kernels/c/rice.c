/* The `rice` coder: a Golomb code with a power-of-two divisor and an escape. */
#include "bit_string.h"
#include "vectors.h"

enum { ESCAPE = 24 };
/* The lengths of this many codes add up to less than 2^16. */
enum { SUMMED = 512 };

INLINE uint64_t cost(int size, const void *symbols, size_t n, unsigned width, unsigned shift) {
    uint64_t bits = 0;
    size_t i = 0;
    /* Compilers would widen each symbol to shift it, and so hold fewer in a vector. */
    while (size <= 2 && shift < 16 && i + 8 <= n) {
        typedef uint8_t u8x8 __attribute__((vector_size(8), aligned(1), may_alias));
        const uint16_t plain = (uint16_t)(1 + shift), escaped = (uint16_t)(ESCAPE + width);
        u16x8 sums = {0};
        for (const size_t end = MIN(n, i + 8 * SUMMED); i + 8 <= end; i += 8) {
            const void *at = (const uint8_t *)symbols + size * i;
            const u16x8 eight =
                size == 1 ? __builtin_convertvector(*(const u8x8 *)at, u16x8) : *(const u16x8 *)at;
            const u16x8 zeros = eight >> (uint16_t)shift, fits = (u16x8)(zeros < ESCAPE);
            sums += ((zeros + plain) & fits) | (escaped & ~fits);
        }
        for (int k = 0; k < 8; k++) bits += sums[k];
    }
    for (; i < n; i++) {
        uint64_t zeros = load(size, symbols, i) >> shift;
        bits += zeros < ESCAPE ? zeros + 1 + shift : ESCAPE + width;
    }
    return bits;
}

INLINE int64_t plan(int size, const void *symbols, size_t n, unsigned width, gw_rice_code *best) {
    /* The mean bit length follows the bulk of the symbols, where the mean would follow outliers. */
    size_t stride = n / 256 + 1, lengths = 0, taken = 0;
    for (size_t i = 0; i < n; i += stride, taken++) {
        /* Zeros come at random, so a branch on them would often be missed. */
        const uint64_t symbol = load(size, symbols, i);
        lengths += bitlen(symbol | 1) - !symbol;
    }
    unsigned guess = (unsigned)(lengths / taken);
    REQUIRE(guess <= width + 1);
    best->bits = UINT64_MAX;
    for (unsigned shift = guess ? guess - 1 : 0; shift <= MIN(guess + 1, MIN(width, 63)); shift++) {
        uint64_t bits = cost(size, symbols, n, width, shift);
        if (bits < best->bits) *best = (gw_rice_code){bits, shift};
    }
    return 0;
}

int64_t gw_rice_plan(items_in symbols, size_t width, gw_rice_code *result) {
    REQUIRE(symbols.n && width <= 64);
    return BY_SIZE(symbols.item, plan, symbols.data, symbols.n, (unsigned)width, result);
}

INLINE int64_t encode(int size, const void *symbols, size_t n, unsigned width, unsigned shift,
                      bit_writer w) {
    for (size_t i = 0; i < n; i++) {
        uint64_t symbol = load(size, symbols, i), zeros = symbol >> shift;
        uint64_t low = symbol & ((1ull << shift) - 1);
        if (LIKELY(zeros < ESCAPE && shift <= 32)) {
            write_short(&w, (2 * low + 1) << zeros, (unsigned)zeros + 1 + shift);
        } else if (zeros < ESCAPE) {
            write_short(&w, 1ull << zeros, (unsigned)zeros + 1);
            write_bits(&w, low, shift);
        } else {
            write_short(&w, 0, ESCAPE);
            write_bits(&w, symbol, width);
        }
    }
    return bytes_written(&w);
}

int64_t gw_rice_encode(items_in symbols, size_t width, size_t shift, bytes_out out) {
    REQUIRE(width <= 64 && shift < 64);
    const bit_writer w = {.data = out.data, .size = out.n};
    return BY_SIZE(symbols.item, encode, symbols.data, symbols.n, (unsigned)width, (unsigned)shift,
                   w);
}

INLINE int64_t decode(int size, bit_reader r, unsigned width, unsigned shift, void *symbols,
                      size_t n) {
    const uint64_t most_zeros = low_bits(width - shift), mask = low_bits(shift);
    for (size_t i = 0; i < n;) {
        /* Loading is the slowest link of the chain, so one load serves as many symbols as it can.
         */
        uint64_t bits = peek(&r);
        unsigned zeros = (unsigned)__builtin_ctzll(bits | 1u << ESCAPE), used = 0;
        for (int k = 0; k < 4 && i < n; k++, i++) {
            unsigned length = zeros + 1 + shift;
            if (!LIKELY(zeros < ESCAPE && zeros <= most_zeros && used + length <= 56)) break;
            store(size, symbols, i, (uint64_t)zeros << shift | (bits >> (zeros + 1) & mask));
            bits >>= length;
            used += length;
            zeros = (unsigned)__builtin_ctzll(bits | 1u << ESCAPE);
        }
        r.at += used;
        if (LIKELY(used)) continue;
        if (zeros == ESCAPE) {
            r.at += ESCAPE;
            store(size, symbols, i++, read_bits(&r, width));
        } else {
            r.at += zeros + 1;
            uint64_t low = read_bits(&r, shift);
            if (zeros > most_zeros && !overran(&r)) return GW_SYMBOL;
            store(size, symbols, i++, (uint64_t)zeros << (shift & 63) | low);
        }
        if (overran(&r)) return GW_BITS;
    }
    return used_up(&r) ? 0 : GW_BITS;
}

int64_t gw_rice_decode(bytes_in data, size_t width, size_t shift, items_out symbols) {
    REQUIRE(width <= 8 * symbols.item && shift <= width);
    const bit_reader r = {data.data, data.n, 0};
    return BY_SIZE(symbols.item, decode, r, (unsigned)width, (unsigned)shift, symbols.data,
                   symbols.n);
}
