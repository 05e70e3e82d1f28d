//! Section 2: bit strings.

use crate::refusal::{require, Refusal, Result};

pub struct BitReader<'a> {
    bytes: &'a [u8],
    /// Wide enough for a 64-bit field that starts in the middle of a byte.
    held: u128,
    held_bits: u32,
}

impl<'a> BitReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        BitReader {
            bytes,
            held: 0,
            held_bits: 0,
        }
    }

    /// Reads a field of 0 to 64 bits.
    pub fn read(&mut self, bits: u32) -> Result<u64> {
        while self.held_bits < bits {
            let (&byte, rest) = self.bytes.split_first().ok_or(Refusal::Bits)?;
            self.bytes = rest;
            self.held |= u128::from(byte) << self.held_bits;
            self.held_bits += 8;
        }
        let field = self.held & ((1 << bits) - 1);
        self.held >>= bits;
        self.held_bits -= bits;
        Ok(field as u64)
    }

    /// Counts the zeros before a set bit, or gives `None` once it has read `limit` zeros.
    pub fn zeros(&mut self, limit: u32) -> Result<Option<u32>> {
        for zeros in 0..limit {
            if self.read(1)? == 1 {
                return Ok(Some(zeros));
            }
        }
        Ok(None)
    }

    pub fn finish(self) -> Result<()> {
        require(self.bytes.is_empty() && self.held == 0, Refusal::Bits)
    }
}

#[derive(Default)]
pub struct BitWriter {
    bytes: Vec<u8>,
    held: u128,
    held_bits: u32,
}

impl BitWriter {
    /// Writes the low 0 to 64 bits of `value`.
    pub fn write(&mut self, value: u64, bits: u32) {
        self.held |= (u128::from(value) & ((1 << bits) - 1)) << self.held_bits;
        self.held_bits += bits;
        while self.held_bits >= 8 {
            self.bytes.push(self.held as u8);
            self.held >>= 8;
            self.held_bits -= 8;
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        if self.held_bits > 0 {
            self.bytes.push(self.held as u8);
        }
        self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn must_be_used_up_exactly() {
        let after_three_bits = |bytes: &[u8]| {
            let mut bits = BitReader::new(bytes);
            bits.read(3)?;
            bits.finish()
        };
        assert_eq!(after_three_bits(&[0b111]), Ok(()));
        for bytes in [&[][..], &[0b1000], &[0, 0]] {
            assert_eq!(after_three_bits(bytes), Err(Refusal::Bits));
        }
    }
}
