//! Section 9.2: `rice`.

use crate::bit_string::BitReader;
use crate::body::Body;
use crate::memory;
use crate::refusal::{require, Refusal, Result};

const ESCAPE_ZEROS: u32 = 24;

pub fn read(body: &mut Body, n: usize, width: u32) -> Result<Vec<u64>> {
    let shift = super::read_shift(body, width)?;
    let length = body.varint()?;
    let mut bits = BitReader::new(body.bytes(length)?);
    let symbols = memory::generated(n, |_| {
        let Some(zeros) = bits.zeros(ESCAPE_ZEROS)? else {
            return bits.read(width);
        };
        // With a shift near 64, a symbol that is too large would wrap in a `u64`.
        let symbol = u128::from(zeros) << shift | u128::from(bits.read(shift)?);
        require(symbol >> width == 0, Refusal::Symbol)?;
        Ok(symbol as u64)
    })?;
    bits.finish()?;
    Ok(symbols)
}
