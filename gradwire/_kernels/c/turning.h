/* Transposing a piece of a float32 matrix, four lines at a time. */
#ifndef GW_TURNING_H
#define GW_TURNING_H

#include "vectors.h"

/* `h` rows of `w` values, `from_stride` apart, become `w` rows that are `to_stride` apart. */
INLINE void turn_piece(const float *restrict from, size_t from_stride, size_t h, size_t w,
                       float *restrict to, size_t to_stride) {
    for (size_t x = 0; x + 4 <= w; x += 4) {
        for (size_t y = 0; y + 4 <= h; y += 4) {
            u32x4 rows[4];
            UNROLL for (size_t k = 0; k < 4; k++) rows[k] =
                *(const u32x4 *)(from + (y + k) * from_stride + x);
            UNROLL for (int round = 0; round < 2; round++) {
                const u32x4 a = rows[0], b = rows[1], c = rows[2], d = rows[3];
                rows[0] = SHUFFLE(u32x4, a, c, 0, 4, 1, 5),
                rows[1] = SHUFFLE(u32x4, a, c, 2, 6, 3, 7);
                rows[2] = SHUFFLE(u32x4, b, d, 0, 4, 1, 5),
                rows[3] = SHUFFLE(u32x4, b, d, 2, 6, 3, 7);
            }
            UNROLL for (size_t k = 0; k < 4; k++) * (u32x4 *)(to + (x + k) * to_stride + y) =
                rows[k];
        }
    }
    for (size_t y = h - h % 4; y < h; y++)
        for (size_t x = 0; x < w; x++) to[x * to_stride + y] = from[y * from_stride + x];
    for (size_t x = w - w % 4; x < w; x++)
        for (size_t y = 0; y < h; y++) to[x * to_stride + y] = from[y * from_stride + x];
}

#endif
