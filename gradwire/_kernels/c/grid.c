/* Expanding the `grid` block: first the sign of each code, then its value. */
#ifndef real
#include <float.h>

#include "matrices.h"
#include "trellis.h"
#include "vectors.h"

enum { RUN = 512, CODE_MASK = 0x3FFFFFFF };

/* A code below SIGN fits in a byte with its sign, and such a byte can pick its value from a table.
 * That repays filling the table from LOOK_UP_FROM codes on. */
enum { SIGN = 128, LOOK_UP_FROM = 1024 };

/* Each bit of the states, in the top bit of a byte for each trellis. */
typedef struct {
    u8x16 low, middle, high;
} trellis_states;

/* Puts in `marked` the low seven bits of each code, under its sign, and gives whether those are
 * all its bits. There are up to RUN codes, which start at a multiple of TRELLISES. */
INLINE int64_t find_signs(int size, const void *codes, size_t n, bool trellis,
                          trellis_states *states, uint8_t *marked) {
    const uint8_t *bytes = codes;
    if (size > 1 || n % TRELLISES) {
        for (size_t i = 0; i < n; i++) marked[i] = (uint8_t)load(size, codes, i);
        for (size_t i = n; i % TRELLISES; i++) marked[i] = 0;
        bytes = marked;
    }
    trellis_states s = *states;
    u8x16 seen = {0};
    for (size_t i = 0; i < n; i += TRELLISES) {
        const u8x16 code = *(const u8x16 *)(bytes + i);
        /* SSE2 shifts no bytes. What crosses from one to the next stays below the top bit. */
        const u8x16 odd = (u8x16)((u16x8)code << 7), parity = (u8x16)((u16x8)(code + 1) << 6);
        *(u8x16 *)(marked + i) = ((odd ^ s.low) & SIGN) | (code & (SIGN - 1));
        seen |= code;
        /* This is next_state, which is linear in the bits. */
        if (trellis) s = (trellis_states){s.low ^ s.middle, s.low ^ s.high ^ parity, s.low};
    }
    *states = s;
    const u64x2 large = (u64x2)(seen & SIGN);
    return size == 1 && !(large[0] | large[1]);
}

#define HOOKS grid.h
#include "simd/hooks.h"

#define TEMPLATE "grid.c"
#include "each_real.h"

/* No sum is ever -0, so the sign of level 0 is free to differ between a hook and the plain loop. */
int64_t gw_grid_expand(items_in codes, bool trellis, bytes_in magnitudes, reals_out sum, bool add) {
    REQUIRE(sum.n == codes.n && codes.item <= 4);
    return BY_REAL(sum.item, expand, codes, trellis, magnitudes, sum.data, add, NULL);
}

int64_t gw_add_grid(items_in codes, bool trellis, bytes_in magnitudes, f32_out sum,
                    double *result) {
    REQUIRE(sum.n == codes.n && codes.item <= 4);
    *result = 0;
    return expand_f32(codes, trellis, magnitudes, sum.data, true, result);
}

#else

INLINE real R(value)(uint32_t code, bool trellis, uint8_t marked, const real table[4]) {
    const int32_t level = (int32_t)(((code & CODE_MASK) + !trellis) >> !trellis);
    const real first = table[1], second = table[2], third = table[3];
    real magnitude = (real)level * table[0];
    magnitude = level == 1 ? first : magnitude;
    magnitude = level == 2 ? second : magnitude;
    magnitude = level == 3 ? third : magnitude;
    return R(from_bits)(R(bits)(magnitude) ^ (word)(marked & SIGN) << (8 * sizeof(real) - 8));
}

INLINE int64_t R(put_codes)(int size, const void *restrict codes, const uint8_t *restrict marked,
                            size_t n, bool trellis, const real *restrict table, real *restrict sum,
                            bool add) {
    for (size_t i = 0; add && i < n; i++)
        R(put)(sum, i, R(value)((uint32_t)load(size, codes, i), trellis, marked[i], table), true);
    for (size_t i = 0; !add && i < n; i++)
        R(put)(sum, i, R(value)((uint32_t)load(size, codes, i), trellis, marked[i], table), false);
    return 0;
}

/* Puts RUN values that are too small to need the clamp. */
INLINE void R(look_up)(const uint8_t *marked, const real *values, real *sum, bool add) {
    enum { WIDTH = 16 / sizeof(real) };
    typedef real vector LOOSE_VECTOR;
    for (size_t line = 0; line < RUN; line += 4 * WIDTH) {
        prefetch(sum + line, 4096, 1);
        UNROLL for (size_t i = line; i < line + 4 * WIDTH; i += WIDTH) {
#if FRACTION_BITS == 23
            const vector found = {values[marked[i]], values[marked[i + 1]], values[marked[i + 2]],
                                  values[marked[i + 3]]};
#else
            const vector found = {values[marked[i]], values[marked[i + 1]]};
#endif
            *(vector *)(sum + i) = (add ? *(vector *)(sum + i) : (vector){0}) + found;
        }
    }
}

/* `energy` is NULL, or for float32 gets the squares of each run while that is in the cache. */
static int64_t R(expand)(items_in codes, bool trellis, bytes_in magnitudes, real *sum, bool add,
                         double *energy) {
    const size_t n = codes.n, count = magnitudes.n / sizeof(real);
    REQUIRE(count >= 1 && count <= 4);
    real table[4], low, high;
    memcpy(table, magnitudes.data, count * sizeof(real));
    if (!R(range)(table, count, &low, &high)) return GW_NOT_FINITE;
    for (size_t level = count; level < 4; level++) table[level] = (real)level * table[0];
    size_t from = 0;
    trellis_states states = {{0}, {0}, {0}};
    if (sizeof(real) == 4 && trellis) {
        uint32_t each[TRELLISES] = {0};
        from = (size_t)BY_SIZE(codes.item, simd_expand, codes.data, energy ? n / RUN * RUN : n,
                               (const void *)table, each, (void *)sum, add);
        for (size_t at = 0; energy && at < from; at += RUN)
            *energy += energy_of((void *)(sum + at), RUN);
        for (size_t lane = 0; from && lane < TRELLISES; lane++) {
            states.low[lane] = (uint8_t)(each[lane] << 7);
            states.middle[lane] = (uint8_t)(each[lane] << 6);
            states.high[lane] = (uint8_t)(each[lane] << 5);
        }
    }
    real values[2 * SIGN];
    const bool by_table = n - from >= LOOK_UP_FROM && !R(may_overflow)(MAX(-low, high) * SIGN);
    for (uint32_t byte = 0; by_table && byte < 2 * SIGN; byte++)
        values[byte] = R(value)(byte % SIGN, trellis, (uint8_t)byte, table);
    for (; from < n; from += RUN) {
        uint8_t marked[RUN];
        const size_t run = MIN(n - from, RUN);
        const uint8_t *part = (const uint8_t *)codes.data + from * codes.item;
        const bool small = BY_SIZE(codes.item, find_signs, part, run, trellis, &states, marked);
        if (!(by_table && small && run == RUN)) {
            prefetch(sum + from, RUN * sizeof(real), RUN * sizeof(real));
            REQUIRE(!BY_SIZE(codes.item, R(put_codes), part, marked, run, trellis, table,
                             sum + from, add));
        } else if (!(sizeof(real) == 4 && trellis &&
                     simd_look_up(marked, (const void *)table, (void *)(sum + from), add))) {
            if (add) R(look_up)(marked, values, sum + from, true);
            if (!add) R(look_up)(marked, values, sum + from, false);
        }
        if (energy) *energy += energy_of((void *)(sum + from), run);
    }
    return 0;
}

#endif
