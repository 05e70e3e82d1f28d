/* Putting values into tensors. */

/* out[positions] = values */
int64_t gw_scatter(items_in values, u64_in positions, items_out out);

/* Writes the values to `sum`, or adds them, saturating. They are float32 or of the sum's type, and
 * need not be aligned. Refuses values that are not finite. */
int64_t gw_add_values(items_in values, reals_out sum, bool add);

/* Turns infinities into the largest finite values, and NaN into zero. */
void gw_clamp(reals_out values);

typedef struct {
    double before, after;
} gw_changed_energy;

/* out[positions] = x[positions] - values, saturating. `out` is x, or empty to change nothing. Gives
 * the sums of squares of those entries. */
int64_t gw_subtract_at(reals_in values, u64_in positions, reals_in x, reals_out out,
                       gw_changed_energy *result);

/* Adds factor * value to each position's sum, and `weight` to its weight unless the value is zero.
 * The two lie side by side in `pairs`, to share a cache line. No positions means 0, 1, 2 and on. */
int64_t gw_accumulate(reals_in values, u64_in positions, double factor, double weight,
                      reals_out pairs);
