/* Between ascending positions and their index encodings: gaps, bitmaps and seeded draws. */
#include "philox.h"

enum { MAX_SPAN = 1 << 24 };

INLINE int64_t to_gaps(int size, const int64_t *positions, size_t n, int64_t start, void *gaps) {
    store(size, gaps, 0, (uint64_t)(positions[0] - start));
    for (size_t i = 1; i < n; i++)
        store(size, gaps, i, (uint64_t)(positions[i] - positions[i - 1] - 1));
    return 0;
}

/* gaps_encode(positions, start, gaps) */
KERNEL(gaps_encode) {
    REQUIRE(a[0].item == 8 && a[0].n && a[2].n == a[0].n);
    return BY_SIZE(a[2].item, to_gaps, a[0].data, a[0].n, (int64_t)a[1].i, a[2].data);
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

/* positions_decode(symbols, whether they are gaps or offsets, start, span, positions) */
KERNEL(positions_decode) {
    REQUIRE(a[4].item == 8 && a[4].n == a[0].n && a[3].i <= INT64_MAX);
    return BY_SIZE(a[0].item, from_symbols, a[0].data, a[0].n, a[1].i, a[2].i, a[3].i, a[4].data);
}

/* bitmap_encode(positions, start, zeroed bitmap) */
KERNEL(bitmap_encode) {
    const uint64_t *positions = a[0].data;
    uint8_t *bitmap = a[2].data;
    const size_t n = a[0].n, size = bytes_of(a[2]), start = a[1].i;
    REQUIRE(a[0].item == 8);
    /* Positions first become flags of a byte each, so that no store waits for the one before. */
    enum { WINDOW = 4096 };
    for (size_t i = 0; i < n;) {
        const uint64_t place = (positions[i] - start) / 8, first = start + 8 * place;
        REQUIRE(place < size);
        const size_t bytes = MIN(size - place, WINDOW / 8), before = i;
        uint8_t flags[WINDOW];
        memset(flags, 0, 8 * bytes);
        for (uint64_t offset; i < n && (offset = positions[i] - first) < 8 * bytes; i++)
            flags[offset] = 1;
        REQUIRE(i > before);
        for (size_t k = 0; k < bytes; k++)
            bitmap[place + k] |= (uint8_t)(load(8, flags, k) * 0x0102040810204080 >> 56);
    }
    return 0;
}

/* bitmap_decode(bitmap, start, span, positions) -> how many there are */
KERNEL(bitmap_decode) {
    const uint8_t *bitmap = a[0].data;
    uint64_t *positions = a[3].data;
    const size_t size = bytes_of(a[0]), room = a[3].n, start = a[1].i;
    size_t count = 0;
    REQUIRE(a[3].item == 8);
    for (size_t at = 0; at < size; at += 8) {
        uint64_t bits = 0;
        if (LIKELY(at + 8 <= size)) {
            bits = load(8, bitmap + at, 0);
        } else {
            memcpy(&bits, bitmap + at, size - at);
        }
        size_t set = (size_t)__builtin_popcountll(bits);
        if (set > room - count) return GW_POSITIONS;
        /* Four at a time, wanted or not, makes the loop's length predictable. */
        size_t done = 0;
        if (LIKELY(room - count >= 68)) {
            do {
                UNROLL for (int k = 0; k < 4; k++, bits &= bits - 1) positions[count + done++] =
                    start + 8 * at + (size_t)__builtin_ctzll(bits | 1ull << 63);
            } while (bits);
        }
        for (; bits; bits &= bits - 1)
            positions[count + done++] = start + 8 * at + (size_t)__builtin_ctzll(bits);
        count += set;
    }
    if (count && positions[count - 1] - start >= a[2].i) return GW_POSITIONS;
    return (int64_t)count;
}

/* The high 64 bits of the product. */
INLINE uint64_t scale_down(uint64_t r, uint64_t bound) {
    __extension__ typedef unsigned __int128 wide;
    return (uint64_t)((wide)r * bound >> 64);
}

/* seeded_draw(seed, span, count, zeroed bitmap) */
KERNEL(seeded_draw) {
    uint8_t *bitmap = a[3].data;
    const uint64_t span = a[1].i, count = a[2].i;
    REQUIRE(count <= span && span <= MAX_SPAN && bytes_of(a[3]) >= (span + 7) / 8);
    uint32_t words[PHILOX_BATCH];
    for (uint64_t i = 0; i < count; i++) {
        if (2 * i % PHILOX_BATCH == 0) philox(a[0].i, 2 * i, words);
        uint64_t top = span - count + i;
        uint64_t t = scale_down(load(8, words, i % (PHILOX_BATCH / 2)), top + 1);
        if (bitmap[t / 8] >> t % 8 & 1) t = top;
        bitmap[t / 8] |= (uint8_t)(1 << t % 8);
    }
    return 0;
}

/* seeded_split(seed, d, k, log2 of the span, zeroed counts): how many of k distinct uniform
 * positions fall in each span. A span's first `count` places stand for the ones taken. */
KERNEL(seeded_split) {
    uint64_t *counts = a[4].data;
    const uint64_t d = a[1].i, k = a[2].i, order = a[3].i;
    REQUIRE(d && k <= d / 2 && order < 64 && a[4].item == 8 && (d - 1) >> order < a[4].n);
    uint32_t words[PHILOX_BATCH];
    for (uint64_t i = 0, taken = 0; taken < k; i++) {
        if (2 * i % PHILOX_BATCH == 0) philox(a[0].i, 2 * i, words);
        uint64_t t = scale_down(load(8, words, i % (PHILOX_BATCH / 2)), d);
        bool vacant = (t & low_bits((unsigned)order)) >= counts[t >> order];
        counts[t >> order] += vacant;
        taken += vacant;
    }
    return 0;
}
