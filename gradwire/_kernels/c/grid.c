/* Expanding the `grid` block. */
#ifndef real
#include <float.h>

#include "trellis.h"

enum { RUN = 1024 };

/* Signed levels for up to RUN codes, which start at a multiple of TRELLISES. */
INLINE int64_t find_levels(int size, const void *restrict codes, size_t n, bool trellis,
                           uint32_t *restrict states, int32_t *restrict levels) {
    for (size_t i = 0; i < n; i++) levels[i] = (int32_t)(load(size, codes, i) & 0x3FFFFFFF);
    for (size_t i = 0; !trellis && i < n; i++) levels[i] = unzigzag32((uint32_t)levels[i]);
    for (size_t i = n; i % TRELLISES; i++) levels[i] = 0;
    for (size_t from = 0; trellis && from < n; from += TRELLISES) {
        _Pragma("GCC unroll 1") for (size_t lane = 0; lane < TRELLISES; lane++) {
            uint32_t code = (uint32_t)levels[from + lane], flip = 0u - ((code ^ states[lane]) & 1);
            states[lane] = next_state(states[lane], (code + 1) >> 1 & 1);
            levels[from + lane] = (int32_t)((code ^ flip) - flip);
        }
    }
    return 0;
}

#define HOOKS grid.h
#include "simd/hooks.h"

#define TEMPLATE "grid.c"
#include "each_real.h"

/* grid_expand(codes, trellis, the step and then the centroids, sum, add)
 * No sum is ever -0, so the sign of level 0 is free to differ between the two loops. */
KERNEL(grid_expand) { return BY_REAL(a[3].item, expand); }

#else

INLINE void R(put_levels)(const int32_t *restrict levels, size_t n, const real *given,
                          real *restrict sum, bool add) {
    const real step = given[0], first = given[1], second = given[2], third = given[3];
    for (size_t i = 0; i < n; i++) {
        int32_t level = levels[i] < 0 ? -levels[i] : levels[i];
        real magnitude = (real)level * step;
        magnitude = level == 1 ? first : magnitude;
        magnitude = level == 2 ? second : magnitude;
        magnitude = level == 3 ? third : magnitude;
        R(put)(sum, i, levels[i] < 0 ? -magnitude : magnitude, add);
    }
}

static int64_t R(expand)(const gw_arg *a) {
    const size_t n = a[0].n, count = bytes_of(a[2]) / sizeof(real);
    REQUIRE(a[3].n == n && a[0].item <= 4 && a[0].item != 3 && count >= 1 && count <= 4);
    real given[4], low, high;
    memcpy(given, a[2].data, count * sizeof(real));
    if (!R(range)(given, count, &low, &high)) return GW_NOT_FINITE;
    for (size_t level = count; level < 4; level++) given[level] = (real)level * given[0];
    uint32_t states[TRELLISES] = {0};
    size_t from = 0;
    if (sizeof(real) == 4 && a[1].i)
        from = (size_t)BY_SIZE(a[0].item, simd_expand, a[0].data, n, (const void *)given, states,
                               a[3].data, a[4].i);
    for (; from < n; from += RUN) {
        int32_t levels[RUN];
        const size_t run = MIN(n - from, RUN);
        const uint8_t *codes = (const uint8_t *)a[0].data + from * a[0].item;
        real *sum = (real *)a[3].data + from;
        prefetch(sum, RUN * sizeof(real), RUN * sizeof(real));
        REQUIRE(!BY_SIZE(a[0].item, find_levels, codes, run, a[1].i, states, levels));
        if (a[4].i) {
            R(put_levels)(levels, run, given, sum, true);
        } else {
            R(put_levels)(levels, run, given, sum, false);
        }
    }
    return 0;
}

#endif
