"""Section 7.1: the Philox4x32-10 generator."""

from .fields import ceil_div

_LOW32 = 2**32 - 1


def words(seed: int, count: int) -> list[int]:
    """Give the first `count` words of `words(seed)`."""
    return [word for i in range(ceil_div(count, 4)) for word in _block(seed, i)][:count]


def _block(seed: int, i: int) -> tuple[int, int, int, int]:
    c0, c1, c2, c3 = i & _LOW32, i >> 32, 0, 0
    k0, k1 = seed & _LOW32, seed >> 32
    for _ in range(10):
        a = 0xD2511F53 * c0
        b = 0xCD9E8D57 * c2
        c0, c1, c2, c3 = (b >> 32) ^ c1 ^ k0, b & _LOW32, (a >> 32) ^ c3 ^ k1, a & _LOW32
        k0 = (k0 + 0x9E3779B9) & _LOW32
        k1 = (k1 + 0xBB67AE85) & _LOW32
    return c0, c1, c2, c3
