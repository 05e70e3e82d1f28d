/* float32 sums in a fixed number of lanes, so that they vectorize and are the same at every level.
 */
#ifndef GW_LANES_H
#define GW_LANES_H

#include <math.h>

#include "kernel.h"

enum { LANES = 16 };

/* Unrolled before it is vectorized, such a loop would stay scalar. */
#define EACH_LANE _Pragma("GCC unroll 1") for (size_t lane = 0; lane < LANES; lane++)

INLINE float lane_total(const float *lanes) {
    float parts[4];
    for (int k = 0; k < 4; k++)
        parts[k] = (lanes[k] + lanes[k + 8]) + (lanes[k + 4] + lanes[k + 12]);
    return (parts[0] + parts[2]) + (parts[1] + parts[3]);
}

#endif
