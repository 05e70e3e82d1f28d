/* The check of a part: the sum of its words, each times an inner and an outer weight. */
#include "kernel.h"
#include "tables.h"

#define HOOKS checks.h
#include "simd/hooks.h"

enum { BLOCK = GW_CHECK_BLOCK };

INLINE uint64_t outer_weight(uint64_t word) { return gw_mix(BLOCK + word / BLOCK) | 1; }

/* For a value that lies within one word, from byte `at` of the part on. */
INLINE uint64_t weighted(uint64_t value, uint64_t at) {
    return (value << 8 * (at % 4)) * gw_check_weights[at / 4 % BLOCK] * outer_weight(at / 4);
}

uint64_t gw_check_total(bytes_in data, uint64_t at) {
    const uint8_t *p = data.data;
    uint64_t total = 0;
    size_t left = data.n;
    for (; left && at % 4; left--) total += weighted(*p++, at++);
    while (left >= 4) {
        const uint32_t *weights = gw_check_weights + at / 4 % BLOCK;
        const size_t words = MIN(left / 4, BLOCK - at / 4 % BLOCK);
        uint64_t sum = 0;
        for (size_t j = simd_weigh(p, weights, words, &sum); j < words; j++)
            sum += (uint64_t)(uint32_t)load(4, p, j) * weights[j];
        total += sum * outer_weight(at / 4);
        p += 4 * words, at += 4 * words, left -= 4 * words;
    }
    for (; left; left--) total += weighted(*p++, at++);
    return total;
}

int64_t gw_check_parts(bytes_in data, size_t part_bytes, u32_out checks) {
    REQUIRE(part_bytes && checks.n == data.n / part_bytes + !!(data.n % part_bytes));
    for (size_t k = 0, at = 0; k < checks.n; k++, at += part_bytes) {
        const bytes_in part = {data.data + at, MIN(data.n - at, part_bytes), 1};
        checks.data[k] = (uint32_t)(gw_check_total(part, 0) >> 32);
    }
    return 0;
}

INLINE int64_t change_of(int size, u32_in offsets, const void *old, const void *new,
                         uint64_t *result) {
    uint64_t gain = 0;
    for (size_t i = 0; i < offsets.n; i++) {
        const uint64_t from = load(size, old, i), to = load(size, new, i);
        const uint64_t at = (uint64_t)offsets.data[i] * (unsigned)size;
        gain += weighted((to & UINT32_MAX) - (from & UINT32_MAX), at);
        if (size == 8) gain += weighted((to >> 32) - (from >> 32), at + 4);
    }
    *result = gain;
    return 0;
}

int64_t gw_check_change(u32_in offsets, items_in old, items_in new, uint64_t *result) {
    REQUIRE(old.n == offsets.n && new.n == offsets.n &&old.item == new.item);
    *result = 0;
    return old.n ? BY_SIZE(old.item, change_of, offsets, old.data, new.data, result) : 0;
}
