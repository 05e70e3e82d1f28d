/* The encoder's side of the `grid` block. */

/* In steps. An offset is a magnitude less its level. */
typedef struct {
    double squared_error;
    double count_1, count_2, count_3; /* of the values at levels 1, 2 and 3 */
    double offset_1, offset_2, offset_3; /* the sums of those values' offsets */
} gw_grid_errors;

/* Rounds to multiples of `step`, weighing error against bits as grid_quantize.c describes. A
 * value's z is its row's times its column's. The result is zeros unless `measure_errors` is set,
 * and for a large matrix is scaled up from a sample. */
int64_t gw_grid_quantize(reals_in matrix, double step, bool trellis, f32_in row_z, f32_in column_z,
                         double cap, items_out codes, bool measure_errors, gw_grid_errors *result);
