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

/* No sum is ever -0, so the sign of level 0 is free to differ between a hook and the plain loop. */
int64_t gw_grid_expand(items_in codes, bool trellis, bytes_in magnitudes, reals_out sum, bool add) {
    REQUIRE(sum.n == codes.n && codes.item <= 4);
    return BY_REAL(sum.item, expand, codes, trellis, magnitudes, sum.data, add);
}

#else

INLINE void R(put_levels)(const int32_t *restrict levels, size_t n, const real *table,
                          real *restrict sum, bool add) {
    const real step = table[0], first = table[1], second = table[2], third = table[3];
    for (size_t i = 0; i < n; i++) {
        int32_t level = levels[i] < 0 ? -levels[i] : levels[i];
        real magnitude = (real)level * step;
        magnitude = level == 1 ? first : magnitude;
        magnitude = level == 2 ? second : magnitude;
        magnitude = level == 3 ? third : magnitude;
        R(put)(sum, i, levels[i] < 0 ? -magnitude : magnitude, add);
    }
}

static int64_t R(expand)(items_in codes, bool trellis, bytes_in magnitudes, real *sum, bool add) {
    const size_t n = codes.n, count = magnitudes.n / sizeof(real);
    REQUIRE(count >= 1 && count <= 4);
    real table[4], low, high;
    memcpy(table, magnitudes.data, count * sizeof(real));
    if (!R(range)(table, count, &low, &high)) return GW_NOT_FINITE;
    for (size_t level = count; level < 4; level++) table[level] = (real)level * table[0];
    uint32_t states[TRELLISES] = {0};
    size_t from = 0;
    if (sizeof(real) == 4 && trellis)
        from = (size_t)BY_SIZE(codes.item, simd_expand, codes.data, n, (const void *)table, states,
                               (void *)sum, add);
    for (; from < n; from += RUN) {
        int32_t levels[RUN];
        const size_t run = MIN(n - from, RUN);
        const uint8_t *part = (const uint8_t *)codes.data + from * codes.item;
        prefetch(sum + from, RUN * sizeof(real), RUN * sizeof(real));
        REQUIRE(!BY_SIZE(codes.item, find_levels, part, run, trellis, states, levels));
        if (add) {
            R(put_levels)(levels, run, table, sum + from, true);
        } else {
            R(put_levels)(levels, run, table, sum + from, false);
        }
    }
    return 0;
}

#endif
