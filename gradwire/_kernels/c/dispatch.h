/* The table of kernels at each SIMD level, and which levels this CPU can run. */
#ifndef GW_DISPATCH_H
#define GW_DISPATCH_H

#include "kernel.h"

enum { GW_MAX_ARGS = 16 };

typedef struct {
    const char *name, *arguments;
    gw_kernel at_level[3]; /* portable, avx2, avx512 */
} gw_entry;

extern const gw_entry gw_kernels[];
extern const size_t gw_kernel_count;

int gw_best_level(void);

/* Runs a kernel with the rounding and subnormals of the spec, whatever the thread had set. */
int64_t gw_run(gw_kernel kernel, const gw_arg *a);

#endif
