//! Section 9.1: `none`.

use crate::bit_string::{BitReader, BitWriter};
use crate::memory;
use crate::refusal::Result;

/// The bytes in the bit string.
pub fn length(n: usize, width: u32) -> usize {
    (n * width as usize).div_ceil(8)
}

pub fn unpack(bytes: &[u8], n: usize, width: u32) -> Result<Vec<u64>> {
    let mut bits = BitReader::new(bytes);
    let symbols = memory::generated(n, |_| bits.read(width))?;
    bits.finish()?;
    Ok(symbols)
}

/// Writes a whole stream.
pub fn write(out: &mut Vec<u8>, symbols: &[u64]) {
    let width = super::least_width(symbols);
    let mut bits = BitWriter::default();
    for &symbol in symbols {
        bits.write(symbol, width);
    }
    out.extend([super::NONE, width as u8]);
    out.extend(bits.finish());
}
