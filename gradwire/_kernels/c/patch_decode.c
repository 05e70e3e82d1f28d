/* From a patch's gaps and steps to its changes, in one pass over the base that also checks it. */
#include "classes.h"
#include "tables.h"

/* With a change in so many elements, listing a class's members beats searching for each. */
enum { LISTED_FROM = 12 };

typedef struct {
    const uint32_t *gaps;
    const uint8_t *planes;
    size_t count, done;
    uint64_t member; /* of its next change */
} class;

/* The changes of one chunk: a bit for each, a flag for each word that has any, and each one's step
 * at its place. */
typedef struct {
    uint64_t masks[WORDS];
    _Alignas(64) uint8_t flags[WORDS], steps[8 * CHUNK];
} marks;

/* The place of set bit number `rank`, which exists. */
INLINE size_t select_bit(uint64_t mask, uint32_t rank) {
    const uint64_t tops = EACH_BYTE << 7, up_to = bits_by_byte(mask) * EACH_BYTE;
    const size_t shift = (((rank * EACH_BYTE | tops) - up_to) & tops) / 128 * EACH_BYTE >> 53 & 56;
    return shift + gw_set_bits[mask >> shift & 255][(rank - (up_to << 8 >> shift)) & 7];
}

INLINE size_t place_of(const members *m, size_t k, uint32_t member) {
    size_t w = 0;
    UNROLL for (int level = 5; level >= 0; level--) w +=
        (size_t)(m->before[k][w + (1u << level)] <= member) << level;
    return 64 * w + select_bit(mask_of(m, k, w), member - m->before[k][w]);
}

INLINE void mark_class(int size, bool listed, const members *m, size_t k, size_t n, class *c,
                       marks *out) {
    uint16_t places[CHUNK];
    for (size_t w = 0, i = 0; listed && 64 * w < n; w++)
        for (uint64_t mask = mask_of(m, k, w); mask; mask &= mask - 1)
            places[i++] = (uint16_t)(64 * w + (size_t)__builtin_ctzll(mask));
    class own = *c;
    while (own.member < m->before[k][WORDS]) {
        const uint32_t member = (uint32_t)own.member;
        const size_t at = listed ? places[member - m->before[k][0]] : place_of(m, k, member);
        uint64_t step = 0;
        UNROLL for (int b = 0; b < size; b++) step |= (uint64_t)own.planes[b * own.count + own.done]
                                                      << 8 * b;
        out->masks[at / 64] |= 1ull << at % 64, out->flags[at / 64] = 1;
        store(size, out->steps, at, step);
        own.member = ++own.done < own.count ? own.member + 1 + own.gaps[own.done] : UINT64_MAX;
    }
    *c = own;
}

INLINE int64_t find_changes(int size, items_in base, size_t first, bytes_in bounds, class *classes,
                            u32_out offsets, void *old, void *new, gw_changes_found *result) {
    const bool listed = offsets.n * LISTED_FROM > base.n;
    gw_changes_found found = {0, 0};
    _Alignas(64) uint8_t keys[CHUNK];
    members m;
    marks marked;
    REQUIRE(start_members(bounds, &m));
    memset(marked.masks, 0, sizeof marked.masks);
    for (size_t from = 0; from < base.n; from += CHUNK) {
        const size_t n = MIN(base.n - from, CHUNK);
        const uint8_t *x = (const uint8_t *)base.data + from * size;
        found.total += gw_check_total((bytes_in){x, n * size, 1}, (first + from) * size);
        for (size_t i = 0; i < n; i++) keys[i] = key_of(size, x, i);
        memset(keys + n, 0, (0 - n) % 64);
        read_ahead ahead = read_in_steps(x + n * size, CHUNK * size, 2 * m.classes);
        next_members(keys, n, &m, &ahead), memset(marked.flags, 0, WORDS);
        for (size_t k = 0; k <= bounds.n; k++) {
            read_on(&ahead);
            if (listed) {
                mark_class(size, true, &m, k, n, classes + k, &marked);
            } else {
                mark_class(size, false, &m, k, n, classes + k, &marked);
            }
        }
        for (uint64_t words = simd_between(marked.flags, 1, 1); words; words &= words - 1) {
            const size_t w = (size_t)__builtin_ctzll(words);
            for (uint64_t *mask = marked.masks + w; *mask; *mask &= *mask - 1, found.changes++) {
                const size_t i = 64 * w + (size_t)__builtin_ctzll(*mask);
                const uint64_t was = load(size, x, i);
                offsets.data[found.changes] = (uint32_t)(first + from + i);
                store(size, old, found.changes, was);
                store(size, new, found.changes, after_step(size, was, load(size, marked.steps, i)));
            }
        }
    }
    *result = found;
    return 0;
}

int64_t gw_find_changes(items_in base, size_t first, bytes_in bounds, u64_in ends, u32_in gaps,
                        bytes_in planes, u32_out offsets, items_out old, items_out new,
                        gw_changes_found *result) {
    REQUIRE(base.n <= UINT32_MAX && bounds.n < GW_MOST_CLASSES && ends.n == bounds.n + 1);
    REQUIRE(gaps.n && offsets.n == gaps.n && old.n == gaps.n && new.n == gaps.n);
    REQUIRE(old.item == base.item && new.item == base.item &&planes.n == bytes_of(old));
    class classes[GW_MOST_CLASSES];
    for (size_t k = 0, start = 0; k < ends.n; k++) {
        const size_t end = ends.data[k];
        REQUIRE(start <= end && end <= gaps.n);
        classes[k] = (class){gaps.data + start, planes.data + start * base.item, end - start, 0,
                             end > start ? gaps.data[start] : UINT64_MAX};
        start = end;
    }
    return BY_SIZE(base.item, find_changes, base, first, bounds, classes, offsets, old.data,
                   new.data, result);
}
