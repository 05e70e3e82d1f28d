/* The dense algebra behind low-rank factors. Matrices are stored by rows. */

/* A rough product scales each run of this many values along the inner side by itself. */
enum { GW_MATMUL_RUN = 128 };
enum { GW_MATMUL_SHORT_SIDE = 288 };

/* out = p q, where `inner` is the side that they share, and the shorter side of `out` is at most
 * MATMUL_SHORT_SIDE. A `rough` product is twice as fast, and good to about 10 bits. */
int64_t gw_matmul(f32_in p, bool p_transposed, f32_in q, bool q_transposed, size_t inner,
                  bool rough, f32_out out, bytes_out scratch);

size_t gw_matmul_scratch(void);

/* Jacobi's method: finds an orthonormal rotation R, and makes the Gram matrix G into R G R^T. What
 * is left off the diagonal costs little, so a correlation of 2% is left alone. */
int64_t gw_diagonalize(f32_out gram, f32_out rotation);

/* With the Gram matrix G = L L^T, out = L^-1. A row that adds nothing to those before it gets
 * zeros. */
int64_t gw_orthonormalizer(f32_in gram, f32_out out, f64_out scratch);

size_t gw_orthonormalizer_scratch(size_t rows);

/* Zigzagged codes for each row times its multiplier, with `offset` added to a magnitude before it
 * is rounded down. `sums` gets each row's sum of code * scaled value, then each one's of code^2. */
int64_t gw_factor_quantize(f32_in matrix, f64_in multipliers, double offset, u16_out codes,
                           f64_out sums);
