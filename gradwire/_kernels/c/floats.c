/* Widening the narrow float dtypes to float32, and narrowing back. One integer recipe serves all
 * four, so that no result depends on a conversion instruction that only some machines have.
 */
#include "kernel.h"

typedef struct {
    int size, exponent, fraction;
    int32_t largest;
    bool has_infinity;
} format;

#define BY_FORMAT(id, f, ...)                                                                      \
    ((id) == 2   ? f((format){2, 5, 10, 0x7BFF, true}, __VA_ARGS__)                                \
     : (id) == 3 ? f((format){2, 8, 7, 0x7F7F, true}, __VA_ARGS__)                                 \
     : (id) == 4 ? f((format){1, 4, 3, 0x7E, false}, __VA_ARGS__)                                  \
     : (id) == 5 ? f((format){1, 5, 2, 0x7B, true}, __VA_ARGS__)                                   \
                 : GW_MISUSE)

typedef union {
    float value;
    int32_t bits;
} single;

enum { INFINITY_BITS = 0x7F800000, NAN_BITS = 0x7FC00000 };

/* What to add to a float32's bits to turn the format's exponent bias into its own. */
INLINE int32_t rebias(format f) { return (128 - (1 << (f.exponent - 1))) << 23; }

INLINE int64_t widen(format f, items_in elements, uint32_t *restrict wide) {
    const void *restrict narrow = elements.data;
    const size_t n = elements.n;
    REQUIRE(!n || elements.item == (size_t)f.size);
    const int top = 8 * f.size - 1;
    const single unit = {.bits = rebias(f) + (1 - f.fraction) * (1 << 23)};
    for (size_t i = 0; i < n; i++) {
        uint32_t all = (uint32_t)load(f.size, narrow, i);
        int32_t magnitude = (int32_t)all & ((1 << top) - 1);
        int32_t bits = (magnitude << (23 - f.fraction)) + rebias(f);
        if (f.exponent < 8) {
            single subnormal = {.value = (float)magnitude * unit.value};
            bits = magnitude < 1 << f.fraction ? subnormal.bits : bits;
            bits = magnitude > f.largest ? NAN_BITS : bits;
            bits = f.has_infinity && magnitude == f.largest + 1 ? INFINITY_BITS : bits;
        }
        wide[i] = (uint32_t)bits | all >> top << 31;
    }
    return 0;
}

int64_t gw_widen(items_in elements, size_t dtype_id, f32_out out) {
    REQUIRE(out.n == elements.n);
    return BY_FORMAT(dtype_id, widen, elements, (uint32_t *)out.data);
}

INLINE int64_t narrow(format f, const uint32_t *restrict wide, items_out elements) {
    void *restrict narrow = elements.data;
    const size_t n = elements.n;
    REQUIRE(!n || elements.item == (size_t)f.size);
    const int dropped = 23 - f.fraction;
    /* A float whose last place is the format's least subnormal: adding it does the rounding. */
    const single shifter = {.bits = rebias(f) + ((dropped + 1) << 23)};
    int32_t most = 0;
    for (size_t i = 0; i < n; i++) {
        single x = {.bits = (int32_t)(wide[i] & 0x7FFFFFFF)};
        most = MAX(most, x.bits);
        x.bits = MIN(x.bits, (f.largest << dropped) + rebias(f));
        int32_t half = (1 << (dropped - 1)) - 1 + (x.bits >> dropped & 1);
        int32_t bits = (x.bits - rebias(f) + half) >> dropped;
        if (f.exponent < 8) {
            single shifted = {.value = x.value + shifter.value};
            bits = x.bits < rebias(f) + (1 << 23) ? shifted.bits - shifter.bits : bits;
        }
        store(f.size, narrow, i, (uint32_t)bits | wide[i] >> 31 << (8 * f.size - 1));
    }
    return most < INFINITY_BITS ? 0 : GW_NOT_FINITE;
}

int64_t gw_narrow(f32_in values, size_t dtype_id, items_out out) {
    REQUIRE(out.n == values.n);
    return BY_FORMAT(dtype_id, narrow, (const uint32_t *)values.data, out);
}
