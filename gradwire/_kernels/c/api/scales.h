/* The scales of a matrix's rows and columns, and the entropy contexts that they pay for. A line is
 * a row or a column. */

typedef struct {
    double largest, energy;
} gw_magnitudes;

/* Fits |x| ~ row scale * column scale, with column scales that average 1. `scales` gets the rows'
 * and then the columns'. */
int64_t gw_fit_scales(f32_in matrix, size_t columns, f32_out scales, f32_out scratch,
                      gw_magnitudes *result);

size_t gw_fit_scales_scratch(size_t rows, size_t columns);

/* The same for each matrix of a batch. `magnitudes` gets both fields of
 * each one's result. */
int64_t gw_fit_all_scales(f32_in values, u64_in shapes, f32_out scales, f64_out magnitudes,
                          f32_out scratch);

/* Fewer values cannot pay for contexts. */
enum { GW_CONTEXTS_FROM = 4096 };

typedef struct {
    size_t tables, floor; /* as in the `rans` coder; one table means no contexts */
    bool by_rows, by_columns;
    double class_bits; /* about what the classes take */
    double typical_bits; /* a value's, averaged over the bits spent: high if few lines are busy */
} gw_context_choice;

/* Classes for whichever sides save more bits than they take, at this step. */
int64_t gw_choose_contexts(f32_in scales, double step, f32_in fitted, bytes_out row_classes,
                           bytes_out column_classes, gw_context_choice *result);
