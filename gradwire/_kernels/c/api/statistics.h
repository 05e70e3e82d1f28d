/* Ranges, norms and products. */

typedef struct {
    double least, greatest;
    bool finite; /* if not, the others mean nothing */
} gw_range;

/* The range of one or more values. */
int64_t gw_value_range(reals_in values, gw_range *result);

/* out = values * gain, saturating. Refuses values that are not finite. */
int64_t gw_amplify(reals_in values, double gain, reals_out out);

typedef struct {
    double total, magnitudes, squares;
    size_t zeros;
} gw_moment_sums;

/* With y = value * factor - centre, the sums of y, |y| and y^2; and how many values are zero. */
int64_t gw_moments(reals_in values, double factor, double centre, gw_moment_sums *result);

typedef struct {
    double crossed, squares, errors;
} gw_product_sums;

/* With both arrays times the factor, the sums of x y, y^2 and (x - y)^2. */
int64_t gw_products(reals_in x, reals_in y, double factor, gw_product_sums *result);

/* The sum of squares. */
double gw_energy(reals_in values);

/* out = factor * x + y, where `out` may be x or y. Gives the sum of squares of `out`. */
int64_t gw_blend(reals_in x, double factor, reals_in y, reals_out out, double *result);
