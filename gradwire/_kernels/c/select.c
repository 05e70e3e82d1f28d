/* Selection by magnitude. Values are compared by their keys, under which infinity and NaN are the
 * largest, so that a selection never hides them.
 */
#ifndef real
#include "kernel.h"
#include "tables.h"

/* Offsets are found for this many values at a time, and then followed while those are in L1. */
enum { RUN = 2048, SPARE = 16 };
/* This many values stay in the cache, where a pass over all of them costs less than a sample. */
enum { CACHED = 1 << 14 };

/* A matrix cut into tiles of `height` by `width`, each of which keeps its k largest. */
typedef struct {
    size_t rows, columns, height, width, k;
    size_t tallest, biggest; /* the height and area of a tile, where the matrix is smaller */
    /* The entries of one row of tiles are staged, and then sorted by counting their rows. */
    size_t stage;
    gw_tile_sizes sizes;
} tiling;

/* Gives whether the arguments describe `n` values. */
INLINE bool make_tiling(size_t n, size_t columns, size_t height, size_t width, size_t k,
                        tiling *t) {
    if (!n || !columns || n % columns) return false;
    if (!height || !width || height > UINT32_MAX / width || !k || k > height * width) return false;
    const size_t rows = n / columns, tallest = MIN(height, rows);
    const size_t biggest = tallest * MIN(width, columns);
    const size_t in_row = ((columns - 1) / width + 1) * MIN(k, biggest), stage = in_row + biggest;
    const gw_tile_sizes sizes = {.value_scratch = stage + biggest + SPARE,
                                 .place_scratch = stage + tallest + biggest / 2 + SPARE,
                                 .outputs = MIN(((rows - 1) / height + 1) * in_row, n)};
    *t = (tiling){rows, columns, height, width, k, tallest, biggest, stage, sizes};
    /* A staged place is its row in the top 16 bits, and its column. */
    return tallest <= 1 << 16 && columns <= low_bits(48);
}

#define HOOKS select.h
#include "simd/hooks.h"

#define TEMPLATE "select.c"
#include "each_real.h"

int64_t gw_collect(reals_in values, uint64_t least, uint64_t start, u64_out positions,
                   reals_out kept) {
    REQUIRE(positions.n >= values.n && kept.n >= values.n);
    return BY_REAL(values.item, collect, values.data, values.n, least, start, positions.data,
                   kept.data);
}

int64_t gw_keep_largest(u64_out positions, reals_out values, size_t k) {
    REQUIRE(positions.n == values.n && k && k <= values.n);
    return BY_REAL(values.item, compact, positions.data, values.data, values.n, k);
}

/* With room for k more and a run, the outputs are seldom compacted. */
size_t gw_largest_bound(size_t count, size_t k) { return MIN(count, 2 * k + 2 * RUN); }

int64_t gw_largest(reals_in values, size_t k, u64_out positions, reals_out kept) {
    REQUIRE(k && k <= values.n && kept.n == positions.n && kept.n >= gw_largest_bound(values.n, k));
    return BY_REAL(values.item, largest, values.data, values.n, k, positions.data, kept.data,
                   kept.n);
}

int64_t gw_largest_of_tiles_sizes(size_t count, size_t columns, size_t height, size_t width,
                                  size_t k, gw_tile_sizes *result) {
    tiling t;
    REQUIRE(make_tiling(count, columns, height, width, k, &t));
    *result = t.sizes;
    return 0;
}

int64_t gw_largest_of_tiles(reals_in values, size_t columns, size_t height, size_t width, size_t k,
                            uint64_t start, reals_out value_scratch, u64_out place_scratch,
                            u64_out positions, reals_out kept) {
    tiling t;
    REQUIRE(make_tiling(values.n, columns, height, width, k, &t) && kept.n == positions.n);
    REQUIRE(value_scratch.n >= t.sizes.value_scratch && place_scratch.n >= t.sizes.place_scratch);
    return BY_REAL(values.item, largest_of_tiles, values.data, t, start, value_scratch.data,
                   place_scratch.data, positions.data, kept.data, kept.n);
}

#else

/* Copies out those of n values whose key is at least `least`, each with `first` plus its offset.
 * Meanwhile it fetches as many values from the address `next`. */
INLINE size_t R(filter)(const real *x, size_t n, sword least, uintptr_t next, uint32_t first,
                        uint32_t *offsets, real *restrict kept) {
    size_t count = 0, copied = 0, i = 0;
    if (sizeof(real) == 4)
        i = simd_filter((const void *)x, n, (int32_t)least, next, first, offsets, (void *)kept,
                        &count, &copied);
    /* Flags vectorize anywhere, and a multiplication gathers eight of them into a mask. */
    for (; i + 64 <= n; i += 64) {
        uint8_t flags[64];
        uint64_t mask = 0;
        prefetch((const void *)next, i * sizeof(real), 64 * sizeof(real));
        for (size_t k = 0; k < 64; k++) flags[k] = R(key)(x[i + k]) >= least;
        for (size_t k = 0; k < 8; k++)
            mask |= load(8, flags, k) * 0x0102040810204080 >> 56 << 8 * k;
        for (; mask; mask &= mask - 1)
            offsets[count++] = first + (uint32_t)i + (uint32_t)__builtin_ctzll(mask);
    }
    for (; i < n; i++) {
        offsets[count] = first + (uint32_t)i;
        count += R(key)(x[i]) >= least;
    }
    for (; copied < count; copied++) {
        /* The empty statement keeps compilers from using gathers, which are slower than loads. */
        word bits = R(bits)(x[offsets[copied] - first]);
        __asm__("" : "+r"(bits));
        kept[copied] = R(from_bits)(bits);
    }
    return count;
}

/* Appends those of n <= RUN values whose key is at least `least`. */
INLINE size_t R(collect_run)(const real *x, size_t n, sword least, uint64_t start,
                             uint64_t *restrict positions, real *restrict kept) {
    uint32_t offsets[RUN + SPARE];
    const size_t count = R(filter)(x, n, least, (uintptr_t)x + 8192, 0, offsets, kept);
    for (size_t i = 0; i < count; i++) positions[i] = start + offsets[i];
    return count;
}

static int64_t R(collect)(const real *x, size_t n, uint64_t least, uint64_t start,
                          uint64_t *positions, real *kept) {
    REQUIRE(least <= MAGNITUDE_MASK);
    size_t filled = 0;
    for (size_t from = 0; from < n; from += RUN)
        filled += R(collect_run)(x + from, MIN(n - from, RUN), (sword)least, start + from,
                                 positions + filled, kept + filled);
    return (int64_t)filled;
}

INLINE size_t R(count_at_least)(const real *x, size_t n, sword least) {
    size_t total = 0;
    for (size_t from = 0; from < n; from += 1u << 30) {
        word count = 0;
        for (size_t i = from, end = MIN(n, from + (1u << 30)); i < end; i++)
            count += R(key)(x[i]) >= least;
        total += count;
    }
    return total;
}

/* The k largest are those above `key`, and the first `ties` of those equal to it. */
typedef struct {
    sword key;
    size_t ties;
} R(cut);

/* Searches the keys by counting, which vectorizes as no partition or histogram does. A step
 * interpolates on the logarithm of the counts, unless the one before failed to halve them.
 * It may stop at a key that `slack` more than k values reach. */
static R(cut) R(find_cut)(const real *x, size_t n, size_t k, size_t slack) {
    sword low = (sword)MAGNITUDE_MASK, high = 0;
    for (size_t i = 0; i < n; i++) {
        low = MIN(low, R(key)(x[i]));
        high = MAX(high, R(key)(x[i]));
    }
    /* `enough` values reach `low`, and only `few` are above `high`. */
    size_t enough = n, few = 0;
    for (bool halved = true; low < high && enough > k + slack;) {
        double part = 0.5;
        if (halved) {
            double top = bits_f32((float)enough + 0.5f), bottom = bits_f32((float)few + 0.5f);
            part = (top - bits_f32((float)k + 0.5f)) / (top - bottom + 1);
        }
        sword guess = low + 1 + (sword)(part * (double)(high - low - 1));
        guess = MIN(guess, high);
        size_t count = R(count_at_least)(x, n, guess), before = enough - few;
        if (count >= k) {
            low = guess, enough = count;
        } else {
            high = guess - 1, few = count;
        }
        halved = !halved || 2 * (enough - few) <= before;
    }
    return (R(cut)){low, k - few};
}

/* Moves the k largest of n >= k entries to the front, in order, and gives the least key kept. */
static sword R(compact)(uint64_t *positions, real *x, size_t n, size_t k) {
    R(cut) cut = R(find_cut)(x, n, k, 0);
    size_t filled = 0;
    for (size_t i = 0; i < n;) {
        if (sizeof(real) == 4) simd_compact(positions, (void *)x, n, (int32_t)cut.key, &i, &filled);
        for (const size_t end = MIN(i + 16, n); i < end; i++) {
            real value = x[i];
            bool keep = R(key)(value) >= cut.key;
            if (!LIKELY(R(key)(value) != cut.key)) keep = cut.ties && cut.ties--;
            positions[filled] = positions[i];
            x[filled] = value;
            filled += keep;
        }
    }
    return cut.key;
}

INLINE int64_t R(count_if_finite)(const real *x, size_t n) {
    return R(count_at_least)(x, n, R(key)(REAL_MAX) + 1) ? GW_NOT_FINITE : (int64_t)n;
}

/* A key that a few more than k values should reach, going by a sample; or 1. */
static sword R(sampled_key)(const real *x, size_t n, size_t k, real *sample, size_t room) {
    /* The primes keep the stride from lining up with a row. */
    size_t stride = n < 1 << 15 ? 7 : n < 1 << 18 ? 61 : n < 1 << 24 ? 251 : 2039;
    stride *= n / stride / room + 1;
    const size_t size = n / stride;
    const double expected = (double)k * (double)size / (double)n;
    const size_t rank = (size_t)(expected + 3.5 * sqrt(expected) + 3);
    if (n < 1 << 12 || rank >= size) return 1;
    for (size_t i = 0; i < size; i++) sample[i] = x[i * stride + stride / 2];
    const sword key = R(find_cut)(sample, size, rank, 0).key;
    return MAX(key, 1);
}

/* A key that k of the n values reach, and few more; or 1. The values are split into about 4 k
 * groups, and the k-th largest of the groups' maxima is a value that k different ones reach. */
INLINE sword R(bounding_key)(const real *x, size_t n, size_t k, real *restrict maxima) {
    /* The odd stride spreads a heavy column over all the groups. */
    const size_t groups = (4 * k + 63) / 64 * 64, stride = groups + 1, depth = (n + 1) / stride;
    if (depth < 3) return 1;
    for (size_t from = 0; from < groups; from += 64) {
        sword most[64] = {0};
        for (size_t row = 0; row < depth; row++)
            for (size_t i = 0; i < 64; i++)
                most[i] = MAX(most[i], R(key)(x[row * stride + from + i]));
        memcpy(maxima + from, most, sizeof most);
    }
    const sword key = R(find_cut)(maxima, groups, k, k / 4).key;
    return MAX(key, 1);
}

static int64_t R(largest)(const real *x, size_t n, size_t k, uint64_t *positions, real *kept,
                          size_t room) {
    size_t filled = 0;
    const bool cached = n <= CACHED && 4 * k + 64 <= room;
    sword first = cached ? R(bounding_key)(x, n, k, kept) : R(sampled_key)(x, n, k, kept, room);
    /* If the sample misled, the pass is repeated with no threshold to start from. */
    for (;; first = 1) {
        sword least = first;
        filled = 0;
        for (size_t from = 0; from < n; from += RUN) {
            const size_t run = MIN(n - from, RUN);
            if (filled + run > room) {
                least = R(compact)(positions, kept, filled, k);
                least += least < (sword)MAGNITUDE_MASK;
                filled = k;
            }
            filled += R(collect_run)(x + from, run, least, from, positions + filled, kept + filled);
        }
        if (filled >= k || first == 1) break;
    }
    if (filled > k) R(compact)(positions, kept, filled, k);
    return R(count_if_finite)(kept, MIN(filled, k));
}

/* Keeps the k largest of an h by w tile. Their places are offsets within the tile.
 * Inlined, its loops would be short of registers. */
NOT_INLINE size_t R(largest_of_tile)(const real *x, size_t columns, size_t h,
                                                           size_t w, size_t k, uintptr_t next,
                                                           real *copy, uint32_t *offsets,
                                                           uint64_t *places, real *kept) {
    /* A tile's rows lie a stride apart that maps them to few cache sets, so it is copied out. */
    for (size_t y = 0; h > 1 && y < h; y++) memcpy(copy + y * w, x + y * columns, w * sizeof(real));
    const real *tile = h > 1 ? copy : x;
    const sword least = R(bounding_key)(tile, h * w, k, kept);
    size_t count = 0;
    for (size_t y = 0; y < h; y++, next += columns * sizeof(real))
        count += R(filter)(tile + y * w, w, least, next, (uint32_t)(y * w), offsets + count,
                           kept + count);
    for (size_t i = 0; i < count; i++) places[i] = offsets[i];
    if (count > k) R(compact)(places, kept, count, k);
    return MIN(count, k);
}

static int64_t R(largest_of_tiles)(const real *x, tiling t, uint64_t start, real *scratch,
                                   uint64_t *places, uint64_t *positions, real *kept, size_t room) {
    const size_t rows = t.rows, columns = t.columns, height = t.height, width = t.width, k = t.k;
    const size_t area = height * width;
    real *copy = scratch + (0 - (uintptr_t)scratch) % 64 / sizeof(real), *values = copy + t.biggest;
    uint64_t *ends = places + t.stage;
    uint32_t *offsets = (uint32_t *)(ends + t.tallest);
    size_t filled = 0;
    for (size_t top = 0; top < rows; top += height) {
        const size_t h = MIN(height, rows - top);
        size_t staged = 0;
        memset(ends, 0, h * sizeof *ends);
        for (size_t left = 0; left < columns; left += width) {
            const size_t w = MIN(width, columns - left), share = (k * h * w + area - 1) / area;
            const size_t next = left + w < columns ? top * columns + left + w : (top + h) * columns;
            const size_t count = R(largest_of_tile)(x + top * columns + left, columns, h, w, share,
                                                    (uintptr_t)(x + next), copy, offsets,
                                                    places + staged, values + staged);
            for (const size_t end = staged + count; staged < end; staged++) {
                const uint64_t y = h > 1 ? (uint32_t)places[staged] / (uint32_t)w : 0;
                places[staged] = y << 48 | (left + places[staged] - y * w);
            }
        }
        REQUIRE(staged <= room - filled);
        for (size_t i = 0; h > 1 && i < staged; i++) ends[places[i] >> 48]++;
        for (size_t y = 0, at = filled; y < h; y++) {
            const size_t count = ends[y];
            ends[y] = at;
            at += count;
        }
        for (size_t i = 0; i < staged; i++) {
            const size_t y = places[i] >> 48, at = h > 1 ? ends[y]++ : filled + i;
            positions[at] = start + (top + y) * columns + (places[i] & low_bits(48));
            kept[at] = values[i];
        }
        filled += staged;
    }
    return R(count_if_finite)(kept, filled);
}

#endif
