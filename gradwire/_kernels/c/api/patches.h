/* The changes of a patch, to and from the `exponent` encoding and the `steps` block.
 *
 * Offsets count elements from the start of a part, and a call sees the range from offset `first`
 * on. `ends` says where each class's changes end among all. `planes` has, class after class, each
 * byte of its steps, lowest first.
 */

enum { GW_MOST_CLASSES = 16 };

/* How many changes there are, and the check's total over the range of the base. */
typedef struct {
    size_t changes;
    uint64_t total;
} gw_changes_found;

/* Lists the elements that differ, and gives the key of every element unless `keys` is empty. */
int64_t gw_compare(items_in base, items_in changed, size_t first, bytes_out keys, u32_out offsets,
                   items_out old, items_out new, gw_changes_found *result);

/* Writes the bounds of the classes that code these changes best, and gives how many it wrote. */
int64_t gw_choose_classes(bytes_in keys, items_in old, items_in new, bytes_out bounds);

int64_t gw_sort_by_class(bytes_in keys, size_t first, u32_in offsets, items_in old, items_in new,
                         bytes_in bounds, u64_out ends, u32_out gaps, bytes_out planes);

/* The inverse, with the changes ascending. If a class lacks a member, `count` falls short. */
int64_t gw_find_changes(items_in base, size_t first, bytes_in bounds, u64_in ends, u32_in gaps,
                        bytes_in planes, u32_out offsets, items_out old, items_out new,
                        gw_changes_found *result);
