/* Choosing a patch's classes: keys begin apart, and neighbours merge while that costs little. */
#include "matrices.h"
#include "steps.h"

/* So many keys stand for the range, and at most so many changes for all. */
enum { KEY_SAMPLE = 1 << 14, CHANGE_SAMPLE = 1 << 15, RUN = 16 };
/* Steps are told apart by their length in bits, and each of the last lengths takes several. */
enum { LENGTHS = 24 };
/* A class costs its fields and tables, in bits; and a pass over the keys at both ends, for which it
 * must save a bit in so many elements. */
enum { CLASS_BITS = 130, ELEMENTS_PER_BIT = 1 << 13 };
/* Fewer changes could not pay for a second class. */
enum { MOST_CHOSEN = 10, FEWEST_CHANGES = 32 };

typedef struct {
    float members, changes, lengths[LENGTHS];
    float bits, merged_bits; /* of this class, and of it with the next */
    uint8_t lowest_key;
} class;

static float bits_of_class(const class *c) {
    /* The members are a guess, which the changes may exceed. */
    const float members = MAX(c->members, c->changes), kept = members - c->changes;
    const float share = c->changes / members;
    /* For few changes, the logarithms of the two large counts would cancel. */
    float bits = share < 0.02f ? 1.4427f * kept * share * (1 + share / 2)
                               : -kept * log2_of(MAX(1 - share, 1e-9f));
    for (int k = 0; k < LENGTHS; k++)
        bits -= c->lengths[k] * log2_of(MAX(c->lengths[k], 1e-9f) / members);
    return bits;
}

static class merged(const class *c) {
    class both = c[0];
    both.members += c[1].members, both.changes += c[1].changes;
    for (int k = 0; k < LENGTHS; k++) both.lengths[k] += c[1].lengths[k];
    both.bits = bits_of_class(&both);
    return both;
}

static void count_members(bytes_in keys, size_t changes, class *by_key) {
    /* Equal keys in a row would wait for each other in one table. */
    uint32_t counts[4][KEYS] = {{0}};
    size_t taken = 0;
    const size_t wanted = MIN(4 * changes + 1024, (size_t)KEY_SAMPLE);
    /* An odd stride does not line up with the rows. */
    for (size_t at = 0, stride = RUN * (keys.n / wanted | 1); at < keys.n; at += stride)
        for (size_t i = at; i < MIN(at + RUN, keys.n); i++) counts[i % 4][keys.data[i]]++, taken++;
    for (size_t key = 0; key < KEYS; key++) {
        const uint32_t count = counts[0][key] + counts[1][key] + counts[2][key] + counts[3][key];
        by_key[key].members = (float)count * (float)keys.n / (float)taken;
    }
}

INLINE int64_t count_changes(int size, const void *old, const void *new, size_t n, class *by_key) {
    const size_t stride = n / CHANGE_SAMPLE | 1;
    for (size_t i = 0; i < n; i += stride) {
        class *own = by_key + key_of(size, old, i);
        const uint64_t step = step_between(size, load(size, old, i), load(size, new, i));
        const unsigned length = bitlen(step / 2);
        own->lengths[size <= 2 ? length : length * LENGTHS / (8 * (unsigned)size)] += (float)stride;
    }
    return 0;
}

int64_t gw_choose_classes(bytes_in keys, items_in old, items_in new, bytes_out bounds) {
    REQUIRE(keys.n && old.n && new.n == old.n &&new.item == old.item);
    REQUIRE(bounds.n >= GW_MOST_CLASSES - 1);
    if (old.n < FEWEST_CHANGES) return 0;
    const float worth = CLASS_BITS + (float)keys.n / ELEMENTS_PER_BIT;
    class classes[KEYS];
    memset(classes, 0, sizeof classes);
    count_members(keys, old.n, classes);
    REQUIRE(!BY_SIZE(old.item, count_changes, old.data, new.data, old.n, classes));
    size_t count = 0;
    for (size_t key = 0; key < KEYS; key++) {
        class *own = classes + key;
        for (int k = 0; k < LENGTHS; k++) own->changes += own->lengths[k];
        if (!own->members && !own->changes) continue;
        own->lowest_key = (uint8_t)key, own->bits = bits_of_class(own);
        classes[count++] = *own;
    }
    for (size_t k = 0; k + 1 < count; k++) classes[k].merged_bits = merged(classes + k).bits;
    for (; count > 1; count--) {
        size_t best = 0;
        float least = INFINITY;
        for (size_t k = 0; k + 1 < count; k++) {
            const float loss = classes[k].merged_bits - classes[k].bits - classes[k + 1].bits;
            if (loss < least) least = loss, best = k;
        }
        if (least > worth && count <= MOST_CHOSEN) break;
        classes[best] = merged(classes + best);
        memmove(classes + best + 1, classes + best + 2, (count - best - 2) * sizeof *classes);
        if (best) classes[best - 1].merged_bits = merged(classes + best - 1).bits;
        if (best + 2 < count) classes[best].merged_bits = merged(classes + best).bits;
    }
    for (size_t k = 1; k < count; k++) bounds.data[k - 1] = classes[k].lowest_key;
    return (int64_t)count - 1;
}
