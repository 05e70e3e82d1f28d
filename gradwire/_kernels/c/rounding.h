/* Rounding a window of values to a grid, weighing error against bits: alone, or along the trellis.
 *
 * Let t be a magnitude in steps, and z the step over the local scale. Level c is taken to cost
 * (z c)^2 squared steps in bits, as under a normal density, once the caller has scaled z. With the
 * error, that makes w (c - t / w)^2 and a constant, where w = 1 + z^2: so a value is rounded as if
 * it were t / w, with weight w. Outliers are rarer than that says, so z t is capped; or without
 * the trellis, which leaves the sparsest data to that rounding, z t^2.
 *
 * The search runs on 16-bit integers, so that one 256-bit vector holds all the trellises.
 */
#ifndef GW_ROUNDING_H
#define GW_ROUNDING_H

#include "matrices.h"
#include "trellis.h"

_Static_assert(LANES == (int)TRELLISES, "each lane runs one trellis");

/* A path's history is 16 bits: three for the state that it starts from, and one for each move. A
 * trellis is closed at its best state after a window, so that its decisions stay in L1. */
enum { MOVES = 13, BLOCK = MOVES * LANES, BLOCKS = 12, WINDOW = BLOCKS * BLOCK };
/* A step in the fixed point of targets, and a weight of 1. With z capped at 2 a branch costs at
 * most 1,920, so a block's costs fit 15 bits, and none that starts at `UNREACHED` ever wins. */
enum { STEP_BITS = 7, STEP = 1 << STEP_BITS, UNIT_WEIGHT = 24, UNREACHED = 8000 };
/* Targets below this many steps fit 16 bits as they are. */
enum { NARROW_LEVELS = 248 };

typedef struct {
    /* In steps; then what was rounded to, which is -1 where that lies across zero. */
    _Alignas(64) float values[WINDOW];
    _Alignas(64) int16_t levels[WINDOW];
    /* t / w, less `bases`; and w, with the value's sign. */
    _Alignas(64) int16_t targets[WINDOW], weights[WINDOW];
    _Alignas(64) int32_t bases[WINDOW];
    /* Equal values must not all cross a threshold at the same step, or size would jump with it. */
    _Alignas(64) float dither[WINDOW];
    _Alignas(64) uint16_t states[LANES];
} window;

INLINE void fill_dither(window *w, size_t n) {
    for (size_t i = 0; i < n; i++)
        w->dither[i] = 0.5f + (float)(int32_t)((uint32_t)i * 0x9E3779B1u) * (0.01f * 0x1p-31f);
}

INLINE float weight_of(float t, float z, float cap, bool trellis) {
    /* Subtracting the bits of a float divides by it, to within an eighth. */
    const int32_t most = bits_of(cap) + bits_of(1) - 0x60000 - bits_of(trellis ? t : t * t);
    z = float_of(MIN(MIN(bits_of(z), bits_of(cap)), most));
    return 1 + z * z;
}

typedef struct {
    float inverse; /* of the step */
    float cap, dead_zone;
    bool trellis, wide;
} rounding;

/* A piece of a row, which goes in the window from `at` on. z is `row_z` * `column_z`. */
INLINE int64_t round_alone(int size, window *restrict w, size_t at, const float *restrict x,
                           size_t n, float row_z, const float *restrict column_z, rounding r,
                           void *restrict codes) {
    for (size_t i = 0; i < n; i++) {
        const float value = x[i] * r.inverse, t = fabsf(value);
        const float dither = w->dither[at + i],
                    target = t / weight_of(t, row_z * column_z[i], r.cap, false);
        const int32_t level = (int32_t)(target + dither) & -(t + dither > r.dead_zone + 0.5f);
        w->values[at + i] = value;
        store(size, codes, at + i, (uint32_t)MAX(2 * level + (bits_of(value) >> 31), 0));
    }
    return 0;
}

INLINE void take_targets(bool wide, window *restrict w, size_t at, const float *restrict x,
                         size_t n, float row_z, const float *restrict column_z, rounding r) {
    for (size_t i = 0; i < n; i++) {
        const float value = x[i] * r.inverse, t = fabsf(value);
        const float weight = weight_of(t, row_z * column_z[i], r.cap, true);
        const int32_t target = (int32_t)(t / weight * STEP + w->dither[at + i]);
        /* From level 4 on the choices repeat every four levels. */
        const int32_t rest = wide ? MIN(target, 4 * STEP | (target & (4 * STEP - 1))) : target;
        if (wide) w->bases[at + i] = (target - rest) >> STEP_BITS;
        w->values[at + i] = value;
        w->targets[at + i] = (int16_t)rest;
        w->weights[at + i] = (int16_t)(int32_t)copysignf(weight * UNIT_WEIGHT, value);
    }
}

INLINE int16_t least16(int16_t x, int16_t y) { return x < y ? x : y; }
INLINE int16_t abs16(int16_t x) { return (int16_t)__builtin_abs(x); }

INLINE int16_t branch_cost(int16_t distance, int16_t weight) {
    return (int16_t)((int32_t)(int16_t)(distance << 4) * (int16_t)(distance * weight) >> 16);
}

/* The cost of each kind of branch: [state's parity][branch's parity].
 *
 * On the positive side, parities 0 and 1 offer the levels 0 and 2 modulo 4 in even states, and 3
 * and 1 in odd states. The negative side swaps the states. Level 0 always has parity 0, and level 1
 * parity 1, if only across zero. */
INLINE void price_branches(const int16_t *restrict targets, const int16_t *restrict weights,
                           int16_t branches[restrict 2][2][BLOCK]) {
    for (size_t i = 0; i < BLOCK; i++) {
        const int16_t t = targets[i], sign = weights[i] >> 15, weight = abs16(weights[i]);
        UNROLL for (int odd = 0; odd < 2; odd++) {
            const int16_t shifted = (int16_t)(t + 2 * STEP + ((odd ? ~sign : sign) & STEP));
            const int16_t off = abs16((int16_t)((shifted & (4 * STEP - 1)) - 2 * STEP));
            const int16_t other = least16((int16_t)(2 * STEP - off), (int16_t)(t + STEP));
            branches[odd][0][i] = branch_cost(least16(off, t), weight);
            branches[odd][1][i] = branch_cost(other, weight);
        }
    }
}

/* Viterbi's search over one block. States are numbered here as a shift register's: a move shifts
 * the number down and a new bit in at the top. The middle bit is the parity of the spec's state,
 * and the parity of all four bits is that of the branch. */
INLINE void search_block(int16_t branches[restrict 2][2][BLOCK],
                         int16_t costs[restrict STATES][LANES],
                         uint16_t paths[restrict STATES][LANES]) {
    for (int s = STATES - 1; s >= 0; s--) {
        EACH_LANE costs[s][lane] -= costs[0][lane], paths[s][lane] = (uint16_t)s;
    }
    for (size_t move = 0; move < MOVES; move++) {
        const uint16_t bit = (uint16_t)(STATES << move);
        EACH_LANE {
            int16_t next_costs[STATES];
            uint16_t next_paths[STATES];
            UNROLL for (int k = 0; k < STATES; k++) {
                const int from = k / 2 * 2, top = k % 2, to = k / 2 + 4 * top;
                const int odd = from >> 1 & 1, parity = odd ^ from >> 2 ^ top;
                const size_t i = move * LANES + lane;
                const int16_t first = (int16_t)(costs[from][lane] + branches[odd][parity][i]);
                const int16_t second = (int16_t)(costs[from + 1][lane] + branches[odd][!parity][i]);
                const uint16_t first_path = paths[from][lane], second_path = paths[from + 1][lane];
                next_costs[to] = least16(first, second);
                next_paths[to] =
                    (next_costs[to] == first ? first_path : second_path) | (top ? bit : 0);
            }
            UNROLL for (int s = 0; s < STATES; s++) costs[s][lane] = next_costs[s],
                                                    paths[s][lane] = next_paths[s];
        }
    }
}

/* The nearest level that each move of the block's path allows. */
INLINE void follow_path(const uint16_t *restrict path, const int16_t *restrict targets,
                        const int16_t *restrict weights, int16_t *restrict levels) {
    _Alignas(64) uint16_t odds[LANES], parities[LANES];
    EACH_LANE {
        const uint16_t bits = path[lane];
        odds[lane] = bits >> 1,
        parities[lane] = (uint16_t)((bits ^ bits >> 1 ^ bits >> 2 ^ bits >> 3) << 1);
    }
    for (size_t from = 0; from < BLOCK; from += LANES) {
        EACH_LANE {
            const int16_t t = targets[from + lane], twice = parities[lane] & 2;
            const int16_t swapped = (odds[lane] ^ (uint16_t)weights[from + lane] >> 15) & 1;
            const int16_t residue = (int16_t)(twice - swapped);
            const int16_t moved = (int16_t)(t + 2 * STEP - (int16_t)(residue * STEP));
            const int16_t level = (int16_t)((moved >> STEP_BITS & ~3) + residue);
            /* Near zero the remainders miss level 0, and level 1 across zero. */
            const int16_t near = (int16_t)(3 * STEP / 2 - (int16_t)(twice * (STEP / 2)));
            const int16_t lowest = (int16_t)(swapped * 2 - 1) & (int16_t) - (twice >> 1);
            levels[from + lane] = t < near ? lowest : level;
            odds[lane] >>= 1, parities[lane] >>= 1;
        }
    }
}

/* From the targets of `n` values to their levels. `next` is where the next window's values lie. */
NOT_INLINE void round_on_trellis(window *restrict w, size_t n, const float *next) {
    _Alignas(64) int16_t costs[STATES][LANES], branches[2][2][BLOCK];
    _Alignas(64) uint16_t paths[BLOCKS][STATES][LANES], states[LANES] = {0}, path[LANES];
    const size_t blocks = (n + BLOCK - 1) / BLOCK;
    for (size_t i = n; i < blocks * BLOCK; i++) w->targets[i] = w->weights[i] = 0;
    for (int s = 0; s < STATES; s++)
        EACH_LANE costs[s][lane] = w->states[lane] == s ? 0 : UNREACHED;
    for (size_t block = 0; block < blocks; block++) {
        prefetch(next, block * BLOCK * sizeof *next, BLOCK * sizeof *next);
        price_branches(w->targets + block * BLOCK, w->weights + block * BLOCK, branches);
        search_block(branches, costs, paths[block]);
    }
    for (int s = 1; s < STATES; s++) {
        EACH_LANE {
            states[lane] = costs[s][lane] < costs[0][lane] ? (uint16_t)s : states[lane];
            costs[0][lane] = least16(costs[s][lane], costs[0][lane]);
        }
    }
    memcpy(w->states, states, sizeof states);
    for (size_t block = blocks; block--;) {
        EACH_LANE {
            uint16_t found = 0;
            UNROLL for (int s = 0; s < STATES; s++) found |=
                paths[block][s][lane] & -(states[lane] == s);
            path[lane] = found, states[lane] = found % STATES;
        }
        const size_t at = block * BLOCK;
        follow_path(path, w->targets + at, w->weights + at, w->levels + at);
    }
}

INLINE int64_t put_levels(int size, const window *restrict w, size_t n, bool wide,
                          void *restrict codes) {
    for (size_t i = 0; !wide && i < n; i++) store(size, codes, i, (uint16_t)abs16(w->levels[i]));
    for (size_t i = 0; wide && i < n; i++)
        store(size, codes, i, (uint32_t)(abs16(w->levels[i]) + w->bases[i]));
    return 0;
}

#endif
