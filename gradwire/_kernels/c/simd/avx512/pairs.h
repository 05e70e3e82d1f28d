/* The multiply-add of 16-bit integers. */

enum { HAS_SIMD_ADD_PAIRS = true };

INLINE pair_vector simd_add_pairs(pair_vector sum, pair_vector x, pair_vector y) {
    /* Given the intrinsic, GCC copies every sum to another register and back. */
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
    return sum;
}
