/* Checking a chain of records. */

typedef struct {
    size_t offset;
    uint32_t link;
} gw_chain_end;

/* Follows a message's records from `offset`, where the link before is `link`, for as long as they
 * are whole and have the right link and checksum. Gives where they end, and the last one's link. */
int64_t gw_intact_records(bytes_in message, size_t offset, uint32_t link, gw_chain_end *result);
