/* Other kernels, run on each part of a batch, so that a small tensor costs no call of its own. */
#include <math.h>

#include "batch.h"

int64_t gw_energy_of_each(reals_in values, u64_in ends, f64_out energies) {
    REQUIRE(energies.n == ends.n);
    part own = {0};
    for (size_t k = 0; k < ends.n; k++) {
        REQUIRE(next_part(ends, k, values.n, &own));
        energies.data[k] = gw_energy(PART(reals_in, values, own));
    }
    return 0;
}

/* An element is `words` items of `size` bytes. */
INLINE int64_t has_zeros(int size, const uint8_t *elements, size_t words, size_t n) {
    enum { FEWEST = 16, SAMPLE = 256 };
    size_t sampled = 0, zeros = 0;
    for (size_t i = 0; i < n; i += n / SAMPLE | 1, sampled++)
        zeros += !(load(size, elements, i * words) | load(size, elements, i * words + words - 1));
    return n >= FEWEST && 6 * zeros > sampled;
}

int64_t gw_zeros_in_each(bytes_in elements, size_t size, u64_in ends, bytes_out flags) {
    REQUIRE(size && (size <= 8 || size == 16) && flags.n == ends.n);
    part own = {0};
    for (size_t k = 0; k < ends.n; k++) {
        REQUIRE(next_part(ends, k, elements.n / size, &own));
        const int64_t found = BY_SIZE(MIN(size, 8), has_zeros, elements.data + own.from * size,
                                      (size + 7) / 8, own.to - own.from);
        REQUIRE(found >= 0);
        flags.data[k] = (uint8_t)found;
    }
    return 0;
}

int64_t gw_largest_of_each(reals_in values, u64_in ends, u64_in ks, u64_out positions,
                           reals_out kept, u64_out kept_ends) {
    REQUIRE(ks.n == ends.n && kept_ends.n == ends.n && kept.n == positions.n);
    part own = {0};
    size_t filled = 0;
    for (size_t k = 0; k < ends.n; k++) {
        REQUIRE(next_part(ends, k, values.n, &own));
        const part room = {filled, kept.n};
        const int64_t count =
            gw_largest(PART(reals_in, values, own), ks.data[k], PART(u64_out, positions, room),
                       PART(reals_out, kept, room));
        if (count < 0) return count;
        kept_ends.data[k] = filled += (size_t)count;
    }
    return (int64_t)filled;
}

int64_t gw_gaps_of_each(u64_in positions, u64_in ends, items_out gaps) {
    REQUIRE(gaps.n == positions.n);
    part own = {0};
    for (size_t k = 0; k < ends.n; k++) {
        REQUIRE(next_part(ends, k, positions.n, &own));
        REQUIRE(!gw_gaps_encode(PART(u64_in, positions, own), 0, PART(items_out, gaps, own)));
    }
    return 0;
}

int64_t gw_affine_quantize_each(reals_in values, u64_in ends, size_t group, size_t levels,
                                bool symmetric, reals_out scales, items_out zero_points,
                                u64_out group_ends, items_out codes, reals_out decoded) {
    REQUIRE(group_ends.n == ends.n && zero_points.n == scales.n && codes.n == values.n);
    REQUIRE(!decoded.n || decoded.n == values.n);
    part own = {0}, groups = {0};
    for (size_t k = 0; k < ends.n; k++) {
        REQUIRE(next_part(ends, k, values.n, &own) && own.from < own.to);
        const reals_in x = PART(reals_in, values, own);
        const size_t length = group ? MIN(group, x.n) : x.n;
        groups = (part){groups.to, groups.to + (x.n - 1) / length + 1};
        REQUIRE(groups.to <= scales.n);
        group_ends.data[k] = groups.to;
        gw_range cover = {.finite = true};
        if (!group) REQUIRE(!gw_value_range(x, &cover));
        if (!cover.finite) return GW_NOT_FINITE;
        const reals_out own_scales = PART(reals_out, scales, groups);
        int64_t status = gw_affine_quantize(
            x, length, levels, symmetric, false, 0, !group, cover.least, cover.greatest, own_scales,
            PART(items_out, zero_points, groups), PART(items_out, codes, own));
        if (!status && decoded.n)
            status = gw_affine_expand(PART(items_in, codes, own), length,
                                      (bytes_in){own_scales.data, bytes_of(own_scales), 1},
                                      PART(items_in, zero_points, groups),
                                      PART(reals_out, decoded, own), false);
        if (status) return status;
    }
    return (int64_t)groups.to;
}

int64_t gw_subtract_from_each(reals_in sent, u64_in sent_ends, bool sparse, u64_in positions,
                              reals_out x, u64_in ends, f64_out energies) {
    REQUIRE(sent_ends.n == ends.n && energies.n == ends.n && (!sparse || positions.n == sent.n));
    part own = {0}, entries = {0};
    for (size_t k = 0; k < ends.n; k++) {
        REQUIRE(next_part(ends, k, x.n, &own) && next_part(sent_ends, k, sent.n, &entries));
        const reals_in values = PART(reals_in, sent, entries), before = PART(reals_in, x, own);
        const reals_out after = PART(reals_out, x, own);
        double *energy = energies.data + k;
        if (sparse) {
            gw_changed_energy changed;
            REQUIRE(
                !gw_subtract_at(values, PART(u64_in, positions, entries), before, after, &changed));
            /* Only these entries change, so the sum of squares is mended instead of taken again. */
            *energy = MAX(0, *energy - changed.before) + changed.after;
        } else {
            REQUIRE(!gw_blend(values, -1, before, after, energy));
            if (!isfinite(*energy)) gw_clamp(after);
        }
    }
    return 0;
}
