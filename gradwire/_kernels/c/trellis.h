/* The state machine of the `grid` block's trellis. */
#ifndef GW_TRELLIS_H
#define GW_TRELLIS_H

#include "kernel.h"

enum { TRELLISES = 16, STATES = 8 };

/* The spec's NEXT, a hex digit for each state: the one after parity 0. Parity 1 flips bit 1. */
#define NEXT_AFTER_EVEN 0x43526170u

INLINE uint32_t next_state(uint32_t state, uint32_t parity) {
    return (NEXT_AFTER_EVEN >> 4 * state & 7) ^ parity << 1;
}

#endif
