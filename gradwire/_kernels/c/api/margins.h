/* The scales of a matrix's rows and columns, and its energy. */

/* Fits |factor * x| ~ row scale * column scale, with column scales that average 1. Gives the
 * largest of those magnitudes. */
int64_t gw_margins(reals_in matrix, double factor, f32_out row_scales, f32_out column_scales,
                   f32_out scratch, double *result);

size_t gw_margins_scratch(size_t columns);

typedef struct {
    double largest, squares;
} gw_energy_estimate;

/* The largest magnitude, which is finite only if all are, and the sum of squares. That is taken in
 * float32, and so is good to about six digits if the squares neither overflow nor vanish. */
int64_t gw_rough_energy(f32_in values, gw_energy_estimate *result);
