"""The names that codec strings can use. `catalog` fills in the methods."""

from .options import Method

METHODS: dict[str, type[Method]] = {}

PRESETS = {
    "topk_int8": "topk(ratio=0.1) + affine(bits=8, symmetric=true, block=tensor)",
    "sparseloco": "topk(k=64, tile=64) + codebook(bins=4, sigmas=6)",
    "demo": "dct(tile=64) + topk(k=32, tile=64)",
}
