/* From two tensors to the changes between them, sorted by class. */
#include "classes.h"

/* Notes the keys of a group of up to 64 elements, and gives a bit for each that differs. */
INLINE uint64_t compare_group(int size, const void *restrict base, const void *restrict changed,
                              size_t n, uint8_t *restrict keys) {
    _Alignas(64) uint8_t same[64];
    if (n < 64) memset(same, 255, sizeof same);
    for (size_t i = 0; i < n; i++) {
        same[i] = load(size, base, i) == load(size, changed, i) ? 255 : 0;
        keys[i] = key_of(size, base, i);
    }
    return simd_between(same, 0, 0);
}

INLINE int64_t compare(int size, items_in base, items_in changed, size_t first, bytes_out keys,
                       uint32_t *offsets, void *old, void *new, gw_changes_found *result) {
    gw_changes_found found = {0, 0};
    for (size_t from = 0; from < base.n; from += CHUNK) {
        const size_t n = MIN(base.n - from, CHUNK);
        const uint8_t *x = (const uint8_t *)base.data + from * size;
        const uint8_t *y = (const uint8_t *)changed.data + from * size;
        /* Listing the groups that differ spares a branch on each, which could not be foreseen. */
        uint64_t masks[WORDS];
        uint8_t unwanted[CHUNK], *own = keys.n ? keys.data + from : unwanted;
        size_t starts[WORDS], groups = 0;
        for (size_t at = 0; at < n; at += 64) {
            prefetch(x + at * size, 2048, 64 * size), prefetch(y + at * size, 2048, 64 * size);
            masks[groups] =
                LIKELY(n - at >= 64)
                    ? compare_group(size, x + at * size, y + at * size, 64, own + at)
                    : compare_group(size, x + at * size, y + at * size, n - at, own + at);
            starts[groups] = at, groups += masks[groups] != 0;
        }
        for (size_t g = 0; g < groups; g++) {
            for (uint64_t mask = masks[g]; mask; mask &= mask - 1, found.changes++) {
                const size_t i = starts[g] + (size_t)__builtin_ctzll(mask);
                offsets[found.changes] = (uint32_t)(first + from + i);
                store(size, old, found.changes, load(size, x, i));
                store(size, new, found.changes, load(size, y, i));
            }
        }
        found.total += gw_check_total((bytes_in){x, n * size, 1}, (first + from) * size);
    }
    *result = found;
    return 0;
}

int64_t gw_compare(items_in base, items_in changed, size_t first, bytes_out keys, u32_out offsets,
                   items_out old, items_out new, gw_changes_found *result) {
    REQUIRE(changed.n == base.n && (!keys.n || keys.n == base.n));
    REQUIRE(offsets.n >= base.n && old.n >= base.n && new.n >= base.n);
    REQUIRE(changed.item == base.item && old.item == base.item && new.item == base.item);
    return BY_SIZE(base.item, compare, base, changed, first, keys, offsets.data, old.data, new.data,
                   result);
}

INLINE int64_t sort_by_class(int size, bytes_in keys, size_t first, u32_in offsets, const void *old,
                             const void *new, bytes_in bounds, uint64_t *ends, uint32_t *gaps,
                             uint8_t *planes) {
    members m;
    REQUIRE(start_members(bounds, &m));
    uint8_t class_of[KEYS];
    for (size_t k = 0; k < m.classes; k++)
        memset(class_of + m.lowest[k], (int)k, 1u + m.highest[k] - m.lowest[k]);
    struct {
        size_t start, count, done;
        uint32_t next; /* the member after its last change */
    } classes[GW_MOST_CLASSES] = {{0}};
    for (size_t i = 0; i < offsets.n; i++) classes[class_of[key_of(size, old, i)]].count++;
    for (size_t k = 0, end = 0; k <= bounds.n; k++)
        classes[k].start = end, ends[k] = end += classes[k].count;
    size_t i = 0;
    for (size_t from = 0; from < keys.n && i < offsets.n; from += CHUNK) {
        const size_t n = MIN(keys.n - from, CHUNK);
        uint8_t padded[CHUNK];
        read_ahead ahead = read_in_steps(keys.data + from + n, CHUNK, m.classes);
        if (n % 64) memset(padded, 0, CHUNK), memcpy(padded, keys.data + from, n);
        next_members(n % 64 ? padded : keys.data + from, n, &m, &ahead);
        for (size_t at; i < offsets.n && (at = offsets.data[i] - first - from) < n; i++) {
            const size_t k = class_of[key_of(size, old, i)], start = classes[k].start;
            const size_t count = classes[k].count, done = classes[k].done++;
            REQUIRE(done < count);
            const uint32_t member =
                m.before[k][at / 64] + count_set(mask_of(&m, k, at / 64) & low_bits(at % 64));
            gaps[start + done] = member - classes[k].next, classes[k].next = member + 1;
            const uint64_t step = step_between(size, load(size, old, i), load(size, new, i));
            UNROLL for (int b = 0; b < size; b++) planes[start * size + b * count + done] =
                (uint8_t)(step >> 8 * b);
        }
    }
    REQUIRE(i == offsets.n);
    return 0;
}

int64_t gw_sort_by_class(bytes_in keys, size_t first, u32_in offsets, items_in old, items_in new,
                         bytes_in bounds, u64_out ends, u32_out gaps, bytes_out planes) {
    REQUIRE(old.n == offsets.n && new.n == offsets.n &&new.item == old.item);
    REQUIRE(ends.n == bounds.n + 1);
    REQUIRE(gaps.n == offsets.n && planes.n == bytes_of(old));
    return BY_SIZE(old.item, sort_by_class, keys, first, offsets, old.data, new.data, bounds,
                   ends.data, gaps.data, planes.data);
}
