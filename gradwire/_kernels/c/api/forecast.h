/* Curves of bytes and error against the step, for each matrix of a batch and each rank that may
 * pay. matrices.h says how a batch is laid out. */

/* Point k of a curve is for the step 2^((k - UNIT_POINT) / 2), times the least power of two above
 * the matrix's largest magnitude. They run from float32's precision to past the largest factors. */
enum { GW_POINTS = 72, GW_UNIT_POINT = 48 };

/* The columns of a table of terms. A matrix gets curves only if it is `USED`; and one that sends
 * nothing of it, if it `HAS_OFFSET`. A segment costs `FRAMING` bytes and its own, and any way of
 * coding it `EXTRA_BYTES` more. Its energy is `ENERGY_SHARE` of what errors are relative to.
 * `ENTRY_SPREAD` is as `SPREAD` in a grid's settings. Steps above `TRELLIS_STEP` may use the
 * trellis. `LOG_UNIT` is the caller's. */
enum {
    GW_USED,
    GW_HAS_OFFSET,
    GW_FRAMING,
    GW_EXTRA_BYTES,
    GW_ENERGY_SHARE,
    GW_ENTRY_SPREAD,
    GW_TRELLIS_STEP,
    GW_LOG_UNIT,
    GW_TERMS
};

/* What a curve is for: which matrix, its rank, whether a grid follows the factors, the step at the
 * unit point, and that below which the factors need not go. */
enum { GW_MATRIX, GW_RANK, GW_WITH_GRID, GW_STEP_UNIT, GW_LEAST_FACTOR_STEP, GW_CURVE_FIELDS };

/* `sizes` get logarithms of bytes, and `odds` those of relative errors' odds. Gives how many curves
 * it made. */
int64_t gw_forecast(f32_in values, u64_in shapes, f64_in survey, f32_in energies, f64_in terms,
                    u64_in found, f32_in directions, f32_in strengths, f32_in fitted,
                    f64_out curves, f32_out sizes, f32_out odds, f32_out scratch);

/* The most curves that a matrix with this many directions gets. */
size_t gw_forecast_bound(size_t rank);

size_t gw_forecast_scratch(void);
