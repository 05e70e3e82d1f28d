/* The strongest directions of each matrix of a batch. matrices.h says how a batch is laid out. */

/* With a side this short, the matrix's own Gram matrix is cheaper than an iteration, and exact. */
enum { GW_THIN = 16 };

/* Finds up to `ranks` directions of each, in this many `passes` over it: matrix ~ left^T *
 * diag(strengths) * right. `directions` gets each left and then its right, with unit rows.
 * Strengths fall, and are zero for directions that were not found. Where `warm` is set, `bases`
 * has as many rows in the space of the shorter side to start from. `survey` and `energies` are
 * those of the kernel `survey`. */
int64_t gw_find_directions(f32_in values, u64_in shapes, f64_in survey, f32_in energies,
                           u64_in ranks, size_t passes, bytes_in warm, f32_in bases,
                           f32_out directions, f32_out strengths, f32_out scratch);

/* The size that `scratch` needs. */
int64_t gw_find_directions_scratch(u64_in shapes, u64_in ranks);
