/* Calling any kernel through one signature, at any SIMD level. The Python binding, the fuzzer and
 * the emulated check all go this way. tools/bind_kernels.py writes the tables. */
#ifndef GW_DISPATCH_H
#define GW_DISPATCH_H

#include "kernel.h"

enum { GW_MAX_ARGS = 16, GW_MAX_RESULTS = 8 };

typedef enum { GW_READ, GW_WRITE, GW_SIGNED, GW_UNSIGNED, GW_FLOAT, GW_BOOL } gw_kind;

/* The item sizes that an array may have are a set of bits, each its own size. */
enum { GW_AS_BYTES = 0, GW_REAL_SIZES = 4 | 8 };

/* A parameter, or one value of a result. */
typedef struct {
    const char *name;
    gw_kind kind;
    unsigned item_sizes;
} gw_field;

/* An array of `n` items of `item` bytes, or the integer or bool `i`, or the float `f`. */
typedef struct {
    void *data;
    size_t n, item;
    uint64_t i;
    double f;
} gw_arg;

typedef union {
    uint64_t i;
    double f;
} gw_scalar;

/* Gives GW_MISUSE or 0. */
typedef int (*gw_call)(const gw_arg *args, gw_scalar *results);

typedef struct {
    const char *name;
    gw_call call;
    size_t parameter_count, result_count;
    const gw_field *parameters, *results;
    const char *result_type; /* the named tuple's full name, if the result is a struct */
} gw_kernel;

typedef struct {
    const char *name;
    int64_t value;
} gw_constant;

/* Every level has the same kernels in the same order. Both tables end with a null name. */
const gw_kernel *gw_kernels(int level);
extern const gw_constant gw_constants_portable[];

/* The highest level that this CPU can run: 0 for portable, 1 for avx2, 2 for avx512. */
int gw_best_level(void);

/* Turns each array's `n` from bytes into items. Gives a parameter whose items have the wrong size,
 * or NULL if the kernel may be run. */
const gw_field *gw_check_items(const gw_kernel *kernel, gw_arg *args);

/* Makes the call with the rounding and subnormals of the spec, whatever the thread had set. */
int gw_run(gw_call call, const gw_arg *args, gw_scalar *results);

#endif
