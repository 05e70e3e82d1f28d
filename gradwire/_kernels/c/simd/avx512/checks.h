#include "../avx2/checks.h"
