/* Other kernels, run on each part of a batch. `ends` says where each part of the values ends, and
 * positions count from the start of their part. */

/* The sum of squares of each part. */
int64_t gw_energy_of_each(reals_in values, u64_in ends, f64_out energies);

/* Whether a sample of each part shows that over a sixth of its elements, of `size` bytes, have no
 * bit set. */
int64_t gw_zeros_in_each(bytes_in elements, size_t size, u64_in ends, bytes_out flags);

/* `largest`, with a k for each part. The outputs need room for every k, and for `largest_bound` of
 * any one part. Gives how many it copied. */
int64_t gw_largest_of_each(reals_in values, u64_in ends, u64_in ks, u64_out positions,
                           reals_out kept, u64_out kept_ends);

/* `gaps_encode`, from 0. */
int64_t gw_gaps_of_each(u64_in positions, u64_in ends, items_out gaps);

/* `affine_quantize` to the nearest level. A `group` of 0 is the whole part. `decoded`, unless it is
 * empty, gets what the codes stand for. Gives how many groups there are. */
int64_t gw_affine_quantize_each(reals_in values, u64_in ends, size_t group, size_t levels,
                                bool symmetric, reals_out scales, items_out zero_points,
                                u64_out group_ends, items_out codes, reals_out decoded);

/* Takes the values `sent` off each part of x, saturating: at `positions`, unless they are all
 * there. `energies` has each part's sum of squares, before and after. */
int64_t gw_subtract_from_each(reals_in sent, u64_in sent_ends, bool sparse, u64_in positions,
                              reals_out x, u64_in ends, f64_out energies);
