/* Between ascending positions and their index encodings: gaps, bitmaps and seeded draws. */
#include "philox.h"

enum { MAX_SPAN = 1 << 24 };

INLINE int64_t to_gaps(int size, const uint64_t *positions, size_t n, uint64_t start, void *gaps) {
    store(size, gaps, 0, positions[0] - start);
    for (size_t i = 1; i < n; i++) store(size, gaps, i, positions[i] - positions[i - 1] - 1);
    return 0;
}

int64_t gw_gaps_encode(u64_in positions, uint64_t start, items_out gaps) {
    REQUIRE(positions.n && gaps.n == positions.n);
    return BY_SIZE(gaps.item, to_gaps, positions.data, positions.n, start, gaps.data);
}

INLINE int64_t from_symbols(int size, const void *symbols, size_t n, bool gaps, uint64_t start,
                            uint64_t span, uint64_t *positions) {
    /* `next` is the least offset that may follow. It never passes `span`, so nothing wraps. */
    uint64_t next = 0;
    for (size_t i = 0; i < n; i++) {
        uint64_t gap = load(size, symbols, i) - (gaps ? 0 : next);
        if (!LIKELY(gap < span - next)) return GW_POSITIONS;
        positions[i] = start + next + gap;
        next += gap + 1;
    }
    return 0;
}

int64_t gw_positions_decode(items_in symbols, bool are_gaps, uint64_t start, uint64_t span,
                            u64_out positions) {
    REQUIRE(positions.n == symbols.n && span <= INT64_MAX);
    return BY_SIZE(symbols.item, from_symbols, symbols.data, symbols.n, are_gaps, start, span,
                   positions.data);
}

int64_t gw_bitmap_encode(u64_in positions, uint64_t start, bytes_out bitmap) {
    const size_t n = positions.n, size = bitmap.n;
    /* Positions first become flags of a byte each, so that no store waits for the one before. */
    enum { WINDOW = 4096 };
    for (size_t i = 0; i < n;) {
        const uint64_t place = (positions.data[i] - start) / 8, first = start + 8 * place;
        REQUIRE(place < size);
        const size_t bytes = MIN(size - place, WINDOW / 8), before = i;
        uint8_t flags[WINDOW];
        memset(flags, 0, 8 * bytes);
        for (uint64_t offset; i < n && (offset = positions.data[i] - first) < 8 * bytes; i++)
            flags[offset] = 1;
        REQUIRE(i > before);
        for (size_t k = 0; k < bytes; k++)
            bitmap.data[place + k] |= (uint8_t)(load(8, flags, k) * 0x0102040810204080 >> 56);
    }
    return 0;
}

int64_t gw_bitmap_decode(bytes_in bitmap, uint64_t start, uint64_t span, u64_out positions) {
    uint64_t *out = positions.data;
    const size_t size = bitmap.n, room = positions.n;
    size_t count = 0;
    for (size_t at = 0; at < size; at += 8) {
        uint64_t bits = 0;
        if (LIKELY(at + 8 <= size)) {
            bits = load(8, bitmap.data + at, 0);
        } else {
            memcpy(&bits, bitmap.data + at, size - at);
        }
        size_t set = (size_t)__builtin_popcountll(bits);
        if (set > room - count) return GW_POSITIONS;
        /* Four at a time, wanted or not, makes the loop's length predictable. */
        size_t done = 0;
        if (LIKELY(room - count >= 68)) {
            do {
                UNROLL for (int k = 0; k < 4; k++, bits &= bits - 1) out[count + done++] =
                    start + 8 * at + (size_t)__builtin_ctzll(bits | 1ull << 63);
            } while (bits);
        }
        for (; bits; bits &= bits - 1)
            out[count + done++] = start + 8 * at + (size_t)__builtin_ctzll(bits);
        count += set;
    }
    if (count && out[count - 1] - start >= span) return GW_POSITIONS;
    return (int64_t)count;
}

/* The high 64 bits of the product. */
INLINE uint64_t scale_down(uint64_t r, uint64_t bound) {
    __extension__ typedef unsigned __int128 wide;
    return (uint64_t)((wide)r * bound >> 64);
}

int64_t gw_seeded_draw(uint64_t seed, uint64_t span, uint64_t count, bytes_out bitmap) {
    REQUIRE(count <= span && span <= MAX_SPAN && bitmap.n >= (span + 7) / 8);
    uint32_t words[PHILOX_BATCH];
    for (uint64_t i = 0; i < count; i++) {
        if (2 * i % PHILOX_BATCH == 0) philox(seed, 2 * i, words);
        uint64_t top = span - count + i;
        uint64_t t = scale_down(load(8, words, i % (PHILOX_BATCH / 2)), top + 1);
        if (bitmap.data[t / 8] >> t % 8 & 1) t = top;
        bitmap.data[t / 8] |= (uint8_t)(1 << t % 8);
    }
    return 0;
}

/* A span's first `count` places stand for the ones taken. */
int64_t gw_seeded_split(uint64_t seed, uint64_t d, uint64_t k, size_t order, u64_out counts) {
    REQUIRE(d && k <= d / 2 && order < 64 && (d - 1) >> order < counts.n);
    uint32_t words[PHILOX_BATCH];
    for (uint64_t i = 0, taken = 0; taken < k; i++) {
        if (2 * i % PHILOX_BATCH == 0) philox(seed, 2 * i, words);
        uint64_t t = scale_down(load(8, words, i % (PHILOX_BATCH / 2)), d);
        bool vacant = (t & low_bits((unsigned)order)) >= counts.data[t >> order];
        counts.data[t >> order] += vacant;
        taken += vacant;
    }
    return 0;
}
