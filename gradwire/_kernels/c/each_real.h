/* Includes the file TEMPLATE once for each working type. There, `real` is the type, `word` and
 * `sword` are the integers of its size, and R(name) is a name with the type's suffix.
 */
#include <float.h>
#include <math.h>

#define real float
#define word uint32_t
#define sword int32_t
#define R(name) name##_f32
#define REAL_MAX FLT_MAX
#define REAL_MIN FLT_MIN
#define FRACTION_BITS 23
#include "real.h"
#include TEMPLATE
#undef real
#undef word
#undef sword
#undef R
#undef REAL_MAX
#undef REAL_MIN
#undef FRACTION_BITS

#define real double
#define word uint64_t
#define sword int64_t
#define R(name) name##_f64
#define REAL_MAX DBL_MAX
#define REAL_MIN DBL_MIN
#define FRACTION_BITS 52
#include "real.h"
#include TEMPLATE
