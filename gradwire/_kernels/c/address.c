#include "kernel.h"

uint64_t gw_address(bytes_in data) { return (uintptr_t)data.data; }
