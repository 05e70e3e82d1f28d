/* How to declare a kernel, and the types that a declaration may use.
 *
 * A kernel is a C function named gw_<name>, with a prototype in a header of api/. From that
 * prototype and the comment above it, the build makes the Python function `native.<name>`, and
 * `python tools/bind_kernels.py` writes its entry in stubs/_gradwire_native.pyi. kernel.h includes
 * every header of api/. For examples, see api/statistics.h and api/lowrank.h.
 *
 * Parameters, by position or by name in Python
 *   - Arrays, of the types below.
 *   - size_t, uint64_t and int64_t, taken modulo 2^64; uint32_t, which must fit; double; bool.
 *   - Last, and only in C, a pointer named `result` to a scalar or a struct of scalars.
 *
 * Results
 *   - int64_t is a count or a status. GW_MISUSE, which REQUIRE returns, raises ValueError.
 *   - With a `result` parameter the status is 0 or GW_MISUSE, and Python gets the result in its
 *     place. `typedef struct {...} gw_some_name;` becomes the named tuple SomeName.
 *   - A function that cannot fail may return any other scalar, or void.
 *
 * Sizes
 *   - A kernel that needs working memory takes an array `scratch`, and gw_<name>_scratch() says how
 *     many items that needs.
 *   - `enum { GW_SOME_NAME = ... };` in a header of api/ becomes the constant `native.SOME_NAME`.
 */
#ifndef GW_API_H
#define GW_API_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A contiguous array of `n` items of `item` bytes. A kernel only reads <type>_in, and may write
 * <type>_out too. The binding checks the size of the items, unless the array is empty; the kernel
 * checks `n`. */
#define ARRAY_TYPES(name, type)                                                                    \
    typedef struct {                                                                               \
        const type *data;                                                                          \
        size_t n, item;                                                                            \
    } name##_in;                                                                                   \
    typedef struct {                                                                               \
        type *data;                                                                                \
        size_t n, item;                                                                            \
    } name##_out

ARRAY_TYPES(bytes, uint8_t); /* any buffer, counted in bytes */
ARRAY_TYPES(items, void); /* items of 1, 2, 4 or 8 bytes, for load() and store() */
ARRAY_TYPES(reals, void); /* float32 or float64, and the same for all the reals of one call */
ARRAY_TYPES(u16, uint16_t);
ARRAY_TYPES(u32, uint32_t);
ARRAY_TYPES(u64, uint64_t); /* also int64, as positions are */
ARRAY_TYPES(f32, float);
ARRAY_TYPES(f64, double);

/* Negative statuses. All but the first are refusals of the spec, which Python names and raises. */
enum {
    GW_MISUSE = -1, /* the arguments do not fit together: a fault of the caller, not of a message */
    GW_NOT_FINITE = -2,
    GW_BITS = -3,
    GW_SYMBOL = -4,
    GW_RANS_TABLE = -5,
    GW_RANS_STATE = -6,
    GW_RANS_WORDS = -7,
    GW_POSITIONS = -8,
    GW_TABLE_CODE = -9,
};

#endif
