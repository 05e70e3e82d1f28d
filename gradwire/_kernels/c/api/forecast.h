/* Curves of bytes and error against the step, for each matrix of a batch and each rank that may
 * pay. matrices.h says how a batch is laid out. */

/* Point k of a curve is for the step 2^((k - UNIT_POINT) / 2), times the least power of two above
 * the matrix's largest magnitude. They run from float32's precision to past the largest factors. */
enum { GW_POINTS = 72, GW_UNIT_POINT = 48 };

/* What a curve is for: which matrix, its rank, whether a grid follows the factors, and the step
 * below which the factors need not go. */
enum { GW_MATRIX, GW_RANK, GW_WITH_GRID, GW_LEAST_FACTOR_STEP, GW_CURVE_FIELDS };

/* `spreads` are as `SPREAD` in a grid's settings. A segment costs `framing` bytes and its own; a
 * matrix for which that is negative is skipped. `errors` are relative to the matrix's energy. Gives
 * how many curves it made. */
int64_t gw_forecast(f32_in values, u64_in shapes, f64_in survey, f32_in energies, f64_in spreads,
                    f64_in framing, u64_in found, f32_in directions, f32_in strengths,
                    bytes_in trellis, f32_in fitted, f64_out curves, f32_out sizes, f32_out errors,
                    f32_out scratch);

/* The most curves that a matrix with this many directions gets. */
size_t gw_forecast_bound(size_t rank);

size_t gw_forecast_scratch(void);
