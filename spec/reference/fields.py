"""Section 2: the integer fields of a body, and bit strings."""

from .refusals import Refusal, require


def unzigzag(v: int) -> int:
    return v // 2 if v % 2 == 0 else -((v + 1) // 2)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


class Body:
    """The body of one record, read from the front."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    @property
    def length(self) -> int:
        return len(self._data)

    def take(self, length: int) -> bytes:
        require(self._at + length <= len(self._data), "body-short")
        self._at += length
        return self._data[self._at - length : self._at]

    def unsigned(self, count: int, size: int) -> list[int]:
        """Read `count` little-endian integers of `size` bytes each."""
        data = self.take(count * size)
        return [int.from_bytes(data[at : at + size], "little") for at in range(0, len(data), size)]

    def u8(self) -> int:
        return self.take(1)[0]

    def u64(self) -> int:
        return int.from_bytes(self.take(8), "little")

    def varint(self) -> int:
        value = 0
        for index in range(10):
            byte = self.u8()
            value |= (byte & 0x7F) << (7 * index)
            if byte < 0x80:
                require(value < 2**64 and (byte != 0 or index == 0), "varint")
                return value
        raise Refusal("varint")

    def finish(self) -> None:
        require(self._at == len(self._data), "body-long")


class BitString:
    """A bit string, read from bit 0 of its first byte."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._length = 8 * len(data)
        self._at = 0

    def read(self, width: int) -> int:
        start, end = self._at, self._at + width
        if end > self._length:
            raise Refusal("bits")
        self._at = end
        covering = int.from_bytes(self._data[start // 8 : (end + 7) // 8], "little")
        return (covering >> (start % 8)) & ((1 << width) - 1)

    def zeros(self, most: int) -> int:
        """Count zeros up to a set bit, which is used up too, or stop after `most` zeros."""
        for count in range(most):
            at = self._at
            if at == self._length:
                raise Refusal("bits")
            self._at += 1
            if self._data[at // 8] >> (at % 8) & 1:
                return count
        return most

    def finish(self) -> None:
        left = self._length - self._at
        require(left < 8 and self.read(left) == 0, "bits")
