/* For each part, the best point among its curves. */
#include <math.h>

#include "kernel.h"

/* A log size below this stands for no bytes. */
static const double NO_BYTES = -20;

INLINE double value_at(const float *curve, size_t last, double point) {
    const size_t below = MIN((size_t)point, last - 1);
    return curve[below] + ((double)curve[below + 1] - curve[below]) * (point - (double)below);
}

/* The furthest point that is at most `limit`, going up a curve that never falls that way. */
INLINE double last_within(const float *start, ptrdiff_t stride, size_t last, double limit) {
    size_t low = 0, high = last;
    if (start[(ptrdiff_t)last * stride] <= limit) return (double)last;
    if (!(start[0] <= limit)) return 0;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        const bool within = start[(ptrdiff_t)middle * stride] <= limit;
        low = within ? middle : low, high = within ? high : middle;
    }
    const double from = start[(ptrdiff_t)low * stride], to = start[(ptrdiff_t)high * stride];
    const double part = (limit - from) / (to - from);
    return (double)low + (part > 0 ? MIN(part, 1) : 0);
}

INLINE double error_of(double odds) { return 1 / (1 + exp2(-odds)); }

int64_t gw_pick_ways(f32_in sizes, f32_in odds, f64_in shifts, u64_in ways, size_t rule,
                     double setting, f64_in offsets, f64_in weights, u64_out chosen, f64_out picked,
                     gw_way_totals *result) {
    const size_t curves = shifts.n / 3, parts = chosen.n;
    REQUIRE(curves && parts && odds.n == sizes.n && sizes.n / curves > 1 && ways.n >= parts);
    REQUIRE(offsets.n == parts && weights.n == 2 * parts && picked.n == 3 * parts);
    const size_t points = sizes.n / curves, last = points - 1, width = ways.n / parts;
    for (size_t p = 0; p < parts; p++) {
        const double limit = setting + offsets.data[p];
        double least = 0, best_point = 0, best_size = 0, best_odds = 0;
        uint64_t before = UINT64_MAX;
        for (size_t k = 0; k < width; k++) {
            const uint64_t way = ways.data[p * width + k];
            REQUIRE(way < curves);
            if (way == before) continue;
            before = way;
            const float *own_sizes = sizes.data + way * points,
                        *own_odds = odds.data + way * points;
            const double size_bias = shifts.data[curves + way],
                         odds_bias = shifts.data[2 * curves + way];
            double point = setting - shifts.data[way];
            if (rule == GW_WITHIN_ERROR) point = last_within(own_odds, 1, last, limit - odds_bias);
            if (rule == GW_WITHIN_SIZE)
                point = (double)last - last_within(own_sizes + last, -1, last, limit - size_bias);
            point = point > 0 ? MIN(point, (double)last) : 0;
            const double size = value_at(own_sizes, last, point) + size_bias;
            const double odd = value_at(own_odds, last, point) + odds_bias;
            const double cost =
                rule == GW_BY_PRICE       ? error_of(odd) + exp2(MIN(MAX(limit, -800), 100) + size)
                : rule == GW_WITHIN_ERROR ? (odd <= limit + 1e-9 ? size : 1e6 + odd)
                                          : (size <= limit + 1e-13 ? odd : 1e6 + size);
            if (k && !(cost < least)) continue;
            least = cost, chosen.data[p] = way, best_point = point, best_size = size,
            best_odds = odd;
        }
        picked.data[p] = best_point;
        const double size = best_size > NO_BYTES ? exp2(best_size) * weights.data[p] : 0;
        const double error = error_of(best_odds) * weights.data[parts + p];
        picked.data[parts + p] = size, picked.data[2 * parts + p] = error;
        result->size += size, result->error += error;
    }
    return 0;
}
