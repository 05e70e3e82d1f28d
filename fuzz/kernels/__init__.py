"""The C kernels that decoding runs, and the part that each argument plays in `harness.c`.

i  an integer or a bool                  w  a buffer that is read and written
m  bytes of a message, so unaligned      o  one that is written, and starts as zeros
r  an aligned buffer to read             p  the same, valid only as far as the result says
s  scratch                               f  like w, of reals whose NaNs all count as one
a  like w, the sum of `add` layers, which the format keeps finite and never -0
"""

ROLES = {
    "crc32c": "mi",
    "find_link": "miii",
    "find_pair": "mii",
    "intact_records": "mii",
    "build_tensors": "mrsoo",
    "unpack": "mio",
    "rice_decode": "miio",
    "rans_decode": "mmiiiimmiiso",
    "positions_decode": "miiio",
    "bitmap_decode": "miip",
    "seeded_draw": "iiio",
    "planes_join": "oimmmmmmmm",
    "widen": "mio",
    "narrow": "rio",
    "scatter": "mro",
    "add_values": "mai",
    "clamp": "w",
    "affine_expand": "mimmai",
    "table_expand": "miirai",
    "grid_expand": "mimai",
    "lowrank_expand": "mmmmiros",
    "tile_products": "fiiiiiiirrs",
    "hadamard": "fi",
    "flip_signs": "wi",
    "check_total": "mi",
    "check_parts": "mio",
    "check_change": "rrr",
    "decode_run": "mrso",
    "find_changes": "rimrrmppp",
}
