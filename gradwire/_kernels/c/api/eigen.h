/* Eigenvectors of a small symmetric matrix. */

/* `matrix` has `values.n` rows. `vectors` gets a unit eigenvector in each row, and `values` their
 * eigenvalues, in no order. `scratch` is as large as the matrix. */
int64_t gw_eigenvectors(f32_in matrix, f32_out values, f32_out vectors, f32_out scratch);
