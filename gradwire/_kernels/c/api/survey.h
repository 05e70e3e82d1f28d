/* A first look at each matrix of a batch. matrices.h says how a batch is laid out. */

/* A matrix with fewer columns than this needs scratch of its own size. */
enum { GW_NARROW = 32 };

/* The columns of a survey. Sums are taken in float32, and mean something only if `LARGEST` is
 * finite, and from 2^-32 to 2^32. A line is live if its energy, its sum of squares, is not zero.
 * `FRACTION_BITS` is how many of float32's are in use. `DISTINCT` counts distinct values up to
 * `MOST_DISTINCT` + 1. */
enum {
    GW_LARGEST,
    GW_MEAN,
    GW_ENERGY,
    GW_NONZEROS,
    GW_LIVE_ROWS,
    GW_LIVE_COLUMNS,
    GW_FRACTION_BITS,
    GW_DISTINCT,
    GW_SURVEY_FIELDS
};
enum { GW_MOST_DISTINCT = 256 };

/* `energies` gets those of each matrix's rows, and then of its columns. */
int64_t gw_survey(f32_in values, u64_in shapes, f32_out energies, f64_out survey, f32_out scratch);

/* What `blend` and then `survey` would do for one matrix that is not narrow, in one pass. */
int64_t gw_blend_and_survey(f32_in x, double factor, f32_in y, size_t columns, f32_out out,
                            f32_out energies, f64_out survey);
