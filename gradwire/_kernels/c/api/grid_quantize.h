/* The encoder's side of the `grid` block, for a batch of matrices. matrices.h says how one is laid
 * out, and stream_table.h what `streams` and the classes hold. */

/* The columns of a table of settings. A matrix whose `STEP` is zero is skipped. Contexts and the
 * trellis are chosen for `CHOSEN_STEP`, so that size can follow the step without jumps. `SPREAD` is
 * 1, unless the values are entries with that many places for each. With `MUST_SEND` at least
 * the largest value is sent. */
enum { GW_STEP, GW_CHOSEN_STEP, GW_SPREAD, GW_MUST_SEND, GW_MAY_USE_TRELLIS, GW_SETTINGS };

/* A matrix's `COUNT` codes are those of all its values; or, if `LISTED`, of those that are not
 * zero, after these gaps. `LEVELS` is how many of its four magnitudes are in use: the step, and
 * centroids. */
enum { GW_COUNT, GW_LISTED, GW_TRELLIS, GW_LEVELS, GW_GRID_FIELDS };

/* `scales` and `sizes` are what fit_all_scales gave. `errors` gets each squared error, which for a
 * large matrix is scaled up from a sample. `gaps` needs room for an eighth of the values, or for
 * all where they are entries. */
int64_t gw_round_to_grids(f32_in values, u64_in shapes, f32_in scales, f64_in sizes,
                          f64_in settings, f32_in fitted, items_out codes, u32_out gaps,
                          u64_out grids, f32_out magnitudes, f64_out errors, u64_out streams,
                          bytes_out row_classes, bytes_out column_classes, f32_out scratch);

/* For matrices with no side longer than this. */
size_t gw_round_to_grids_scratch(size_t longest);

typedef struct {
    double bytes, error;
} gw_grid_probe;

/* What that would give for one matrix, from rounding one row in `share`. */
int64_t gw_probe_grid(f32_in values, f32_in scales, f64_in sizes, f64_in settings, f32_in fitted,
                      size_t share, bytes_out row_classes, bytes_out column_classes,
                      f32_out scratch, gw_grid_probe *result);

/* Adds each matrix's block to it, as a decoder would, and gives its sum of squares then. */
int64_t gw_add_grids(u64_in shapes, items_in codes, u32_in gaps, u64_in grids, f32_in magnitudes,
                     f32_out values, f64_out energies);
