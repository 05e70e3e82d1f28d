/* Where a contiguous array lies. NumPy takes ten times as long to say. */
uint64_t gw_address(bytes_in data);
