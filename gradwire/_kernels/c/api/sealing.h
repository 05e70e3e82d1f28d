/* Fills in the checksum and the link of each of these records, whose lengths and kinds are in
 * place. The first lies at `offset` of its message, after the link `previous`. Gives the last link.
 */
int64_t gw_seal_records(bytes_out records, uint64_t offset, uint32_t previous);
