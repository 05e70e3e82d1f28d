/* Products of matrices that are stored by rows. */

enum { GW_MATMUL_SHORT_SIDE = 288 };

/* out = p q, where `inner` is the side that they share, and `p` has at most MATMUL_SHORT_SIDE
 * rows. */
int64_t gw_matmul(f32_in p, f32_in q, bool q_transposed, size_t inner, f32_out out);
