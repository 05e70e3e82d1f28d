/* The allocator's inner loop. methods/budget/curves.py says what the curves hold. */

/* How a part picks a way. Its limit is the setting plus its own offset.
 *   BY_PRICE: at the setting's own point, the least error and size, priced at 2^limit.
 *   WITHIN_ERROR: the least size whose error's log odds are at most the limit.
 *   WITHIN_SIZE: the least error whose log size is at most the limit.
 * Where no way is within its limit, it picks the nearest. */
enum { GW_BY_PRICE, GW_WITHIN_ERROR, GW_WITHIN_SIZE };

typedef struct {
    double size, error;
} gw_way_totals;

/* `shifts` has each curve's origin, then each one's size bias, then each one's error bias. `ways`
 * has a row of curves for each part, and `weights` each part's factor for size, then each one's for
 * error. `picked` gets each part's point, then each one's weighted size, then each one's error. */
int64_t gw_pick_ways(f32_in sizes, f32_in odds, f64_in shifts, u64_in ways, size_t rule,
                     double setting, f64_in offsets, f64_in weights, u64_out chosen, f64_out picked,
                     gw_way_totals *result);
