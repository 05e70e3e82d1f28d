/* The multiply-add of 16-bit integers. */

enum { HAS_SIMD_ADD_PAIRS = true };

INLINE pair_vector simd_add_pairs(pair_vector sum, pair_vector x, pair_vector y) {
    /* Given intrinsics, GCC keeps several products at once, and then a sum in memory. */
    pair_vector product;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sum), "=&x"(product)
            : "x"(x), "x"(y));
    return sum;
}
