/* Helpers for one working type; see each_real.h. All are branch-free, so that loops vectorize. */

#define MAGNITUDE_MASK ((word)-1 >> 1)

INLINE word R(bits)(real x) {
    word bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE real R(from_bits)(word bits) {
    real x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Keys order values by magnitude, with infinity and then NaN on top. */
INLINE sword R(key)(real x) { return (sword)(R(bits)(x) & MAGNITUDE_MASK); }
INLINE real R(magnitude)(real x) { return R(from_bits)((word)R(key)(x)); }

/* The spec's clamp, for an argument that is not NaN. */
INLINE real R(clamp)(real x) {
    word key = (word)MIN(R(key)(x), R(key)(REAL_MAX));
    return R(from_bits)(key | (R(bits)(x) & ~MAGNITUDE_MASK));
}

/* Whether adding a value of this magnitude can make a finite sum infinite. */
INLINE bool R(may_overflow)(real magnitude) { return !(REAL_MAX + magnitude <= REAL_MAX); }

/* One step of an `add` layer. Without `add` the sum so far is +0, and is not read. */
INLINE void R(put)(real *sum, size_t i, real value, bool add) {
    sum[i] = R(clamp)((add ? sum[i] : 0) + value);
}

/* The nearest integer, for |x| below 2^22. Adding the constant pushes the fraction out. */
INLINE real R(nearest)(real x) {
    const real shifter = (real)(3ull << (FRACTION_BITS - 1));
    return (x + shifter) - shifter;
}

/* Uniform in [0, 1). */
INLINE real R(uniform)(uint64_t key, uint32_t i) {
    return (real)(int32_t)(noise(key, i) >> 8) * (real)0x1p-24;
}

/* The least and greatest of n >= 1 values; false if any is not finite. Compilers will not
 * vectorize a minimum of floats, so the bits are mapped to integers of the same order. */
INLINE bool R(range)(const real *x, size_t n, real *low, real *high) {
    const int sign = 8 * sizeof(real) - 1;
    sword least = (sword)MAGNITUDE_MASK, most = -least - 1;
    for (size_t i = 0; i < n; i++) {
        sword bits = (sword)R(bits)(x[i]);
        sword ordered = bits ^ (sword)((word)(bits >> sign) >> 1);
        least = MIN(least, ordered);
        most = MAX(most, ordered);
    }
    *low = R(from_bits)((word)least ^ ((word)(least >> sign) >> 1));
    *high = R(from_bits)((word)most ^ ((word)(most >> sign) >> 1));
    return R(key)(*low) <= R(key)(REAL_MAX) && R(key)(*high) <= R(key)(REAL_MAX);
}
