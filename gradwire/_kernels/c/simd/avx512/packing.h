#include "../avx2/packing.h"
