/* Directions as `lowrank` blocks, for a batch of matrices. matrices.h says how one is laid out, and
 * stream_table.h what `streams` and the classes hold. */

/* Rounds the first `ranks` of each matrix's `found` directions at its step, and lowers `ranks` to
 * the number that are not all zeros then. `codes` gets each left factor and then its right. */
int64_t gw_round_factors(u64_in shapes, u64_in found, f32_in directions, f32_in strengths,
                         u64_out ranks, f64_in steps, f32_in fitted, f32_out scales,
                         u16_out weights, u16_out codes, u64_out streams, bytes_out row_classes,
                         bytes_out column_classes, f32_out scratch);

/* For matrices with no side longer than this. */
size_t gw_round_factors_scratch(size_t longest);

/* out = onto + each matrix's block, as a decoder computes it. `onto` may be `out`. */
int64_t gw_add_factors(u64_in shapes, u64_in ranks, f32_in scales, u16_in weights, u16_in codes,
                       f32_in onto, f32_out out, u32_out scratch);
