//! Section 2: varints and the other integer conventions.

use crate::refusal::{require, Refusal, Result};

/// Returns the varint at the start of `bytes`, and its length.
pub fn read(bytes: &[u8]) -> Result<(u64, usize)> {
    let mut value = 0;
    for (i, &byte) in bytes.iter().enumerate() {
        // The tenth byte holds only bit 63, and nothing may follow it.
        require(i < 9 || byte <= 1, Refusal::Varint)?;
        value |= u64::from(byte & 0x7F) << (7 * i);
        if byte < 0x80 {
            require(byte != 0 || i == 0, Refusal::Varint)?;
            return Ok((value, i + 1));
        }
    }
    Err(Refusal::BodyShort)
}

pub fn write(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub fn bitlen(value: u64) -> u32 {
    u64::BITS - value.leading_zeros()
}

pub fn unzigzag(value: u64) -> i64 {
    (value >> 1) as i64 ^ -((value & 1) as i64)
}

pub fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

/// The unsigned integer stored in at most eight bytes.
pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .rfold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// Fills at most eight bytes with the low bytes of `value`.
pub fn store_little_endian(bytes: &mut [u8], value: u64) {
    bytes.copy_from_slice(&value.to_le_bytes()[..bytes.len()]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn round_trips() {
        for value in [0, 127, 128, 1 << 35, u64::MAX] {
            let mut bytes = Vec::new();
            write(&mut bytes, value);
            assert_eq!(read(&bytes), Ok((value, bytes.len())));
            assert_eq!(zigzag(unzigzag(value)), value);
        }
        assert_eq!([0, 1, 2, 3].map(unzigzag), [0, -1, 1, -2]);
    }

    #[test]
    fn refuses_padded_oversized_and_unfinished_forms() {
        assert_eq!(read(&[0x80, 0]), Err(Refusal::Varint));
        assert_eq!(read(&[0xFF; 11]), Err(Refusal::Varint));
        assert_eq!(read(&[0x80]), Err(Refusal::BodyShort));
    }
}
