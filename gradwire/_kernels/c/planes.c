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

int64_t gw_planes_split(items_in elements, bool rotate, bytes_out planes) {
    REQUIRE((elements.item > 1 || !elements.n) && planes.n == bytes_of(elements));
    return rotate ? BY_SIZE(elements.item, split, elements.data, elements.n, true, planes.data)
                  : BY_SIZE(elements.item, split, elements.data, elements.n, false, planes.data);
}

INLINE int64_t join(int size, const bytes_in *given, size_t n, bool rotate,
                    void *restrict elements) {
    const uint8_t *planes[8];
    for (int k = 0; k < size; k++) {
        REQUIRE(given[k].n == n);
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

int64_t gw_planes_join(items_out elements, bool rotate, bytes_in plane_0, bytes_in plane_1,
                       bytes_in plane_2, bytes_in plane_3, bytes_in plane_4, bytes_in plane_5,
                       bytes_in plane_6, bytes_in plane_7) {
    const bytes_in all[] = {plane_0, plane_1, plane_2, plane_3, plane_4, plane_5, plane_6, plane_7};
    REQUIRE(elements.item > 1 || !elements.n);
    return rotate ? BY_SIZE(elements.item, join, all, elements.n, true, elements.data)
                  : BY_SIZE(elements.item, join, all, elements.n, false, elements.data);
}
