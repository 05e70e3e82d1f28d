/* Splitting elements into byte planes, and joining them. */
#include "kernel.h"

/* Written on bytes and 16-bit halves, which compilers turn into shuffles. */
INLINE int64_t split(int size, const uint8_t *restrict elements, size_t n, bool rotate,
                     uint8_t *restrict planes) {
    for (size_t from = 0; from < n; from += 256) {
        size_t end = MIN(n, from + 256);
        prefetch(elements + from * size, 4096, 256 * size);
        NO_OVERLAP for (size_t i = from; i < end; i++) {
            UNROLL for (int half = 0; half < size / 2; half++) {
                uint16_t bits = (uint16_t)load(2, elements, i * (size / 2) + half);
                if (rotate && half == size / 2 - 1) bits = (uint16_t)(bits << 1 | bits >> 15);
                planes[2 * half * n + i] = (uint8_t)bits;
                planes[(2 * half + 1) * n + i] = (uint8_t)(bits >> 8);
            }
        }
    }
    return 0;
}

/* planes_split(elements of 2, 4 or 8 bytes, rotate, planes) */
KERNEL(planes_split) {
    REQUIRE(a[0].item > 1 && bytes_of(a[2]) == bytes_of(a[0]));
    return a[1].i ? BY_SIZE(a[0].item, split, a[0].data, a[0].n, true, a[2].data)
                  : BY_SIZE(a[0].item, split, a[0].data, a[0].n, false, a[2].data);
}

INLINE int64_t join(int size, const gw_arg *given, size_t n, bool rotate, void *restrict elements) {
    const uint8_t *planes[8];
    for (int k = 0; k < size; k++) {
        REQUIRE(bytes_of(given[k]) == n);
        planes[k] = given[k].data;
    }
    for (size_t from = 0; from < n; from += 256) {
        size_t end = MIN(n, from + 256);
        prefetch(elements, from * size + 4096, 256 * size);
        for (int k = 0; k < size; k++) prefetch(planes[k] + from, 1024, 256);
        NO_OVERLAP for (size_t i = from; i < end; i++) {
            UNROLL for (int half = 0; half < size / 2; half++) {
                uint16_t bits = (uint16_t)(planes[2 * half][i] | planes[2 * half + 1][i] << 8);
                if (rotate && half == size / 2 - 1) bits = (uint16_t)(bits >> 1 | bits << 15);
                store(2, elements, i * (size / 2) + half, bits);
            }
        }
    }
    return 0;
}

/* planes_join(elements of 2, 4 or 8 bytes, rotate, eight planes of which the unused are empty) */
KERNEL(planes_join) {
    REQUIRE(a[0].item > 1);
    return a[1].i ? BY_SIZE(a[0].item, join, a + 2, a[0].n, true, a[0].data)
                  : BY_SIZE(a[0].item, join, a + 2, a[0].n, false, a[0].data);
}
