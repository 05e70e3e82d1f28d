/* Products of matrices that are stored by rows. */

/* A rough product scales each run of this many values along the inner side by itself. */
enum { GW_MATMUL_RUN = 128 };
enum { GW_MATMUL_SHORT_SIDE = 288 };

/* out = p q, where `inner` is the side that they share, and the shorter side of `out` is at most
 * MATMUL_SHORT_SIDE. A `rough` product is twice as fast, and good to about 10 bits. */
int64_t gw_matmul(f32_in p, bool p_transposed, f32_in q, bool q_transposed, size_t inner,
                  bool rough, f32_out out, bytes_out scratch);

size_t gw_matmul_scratch(void);
