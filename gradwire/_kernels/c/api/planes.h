/* The byte planes of elements of 2, 4 or 8 bytes. With `rotate`, an element's top 16 bits are
 * rotated left by one, which moves a float's sign below its exponent. */

/* Writes the planes one after another, lowest first. */
int64_t gw_planes_split(items_in elements, bool rotate, bytes_out planes);

/* The inverse of planes_split. Planes beyond the size of an element are not read. */
int64_t gw_planes_join(items_out elements, bool rotate, bytes_in plane_0, bytes_in plane_1,
                       bytes_in plane_2, bytes_in plane_3, bytes_in plane_4, bytes_in plane_5,
                       bytes_in plane_6, bytes_in plane_7);
