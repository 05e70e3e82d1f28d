//! Section 9: streams and coders.

pub mod byte_coder;
mod contexts;
mod frequencies;
pub mod none;
pub mod rans;
mod rice;
mod token;

use crate::body::Body;
use crate::refusal::{require, Refusal, Result};
use crate::varint::bitlen;
use crate::{ByteCoder, Decoder};
use contexts::Contexts;

const NONE: u8 = 0;
const RICE: u8 = 1;
const RANS: u8 = 2;
const RANS_WITH_CONTEXTS: u8 = 3;
const ZSTD: u8 = 4;
const DEFLATE: u8 = 5;
const PLUGIN: u8 = 255;

/// Reads `stream(n, max_width)`. Every caller has bounded `n` by `MAX_ENTRIES`.
pub fn read(body: &mut Body, n: u64, max_width: u32, decoder: &Decoder) -> Result<Vec<u64>> {
    let coder = body.u8()?;
    read_after_coder(body, coder, n as usize, max_width, decoder)
}

fn read_after_coder(
    body: &mut Body,
    coder: u8,
    n: usize,
    max_width: u32,
    decoder: &Decoder,
) -> Result<Vec<u64>> {
    require(matches!(coder, NONE..=DEFLATE | PLUGIN), Refusal::Coder)?;
    let width = u32::from(body.u8()?);
    require(width <= max_width, Refusal::Width)?;
    let byte_coder = match coder {
        NONE => return none::unpack(body.bytes(none::length(n, width) as u64)?, n, width),
        RICE => return rice::read(body, n, width),
        RANS => return rans::read(body, n, width, None),
        RANS_WITH_CONTEXTS => {
            let contexts = Contexts::read(body, n, decoder)?;
            return rans::read(body, n, width, Some(&contexts));
        }
        ZSTD => ByteCoder::Zstd,
        DEFLATE => ByteCoder::Deflate,
        _ => ByteCoder::Plugin(byte_coder::read_name(body)?),
    };
    byte_coder::read(body, byte_coder, n, width, decoder)
}

fn read_shift(body: &mut Body, width: u32) -> Result<u32> {
    let shift = u32::from(body.u8()?);
    require(shift <= width, Refusal::Shift)?;
    Ok(shift)
}

fn least_width(symbols: &[u64]) -> u32 {
    bitlen(symbols.iter().fold(0, |all, symbol| all | symbol))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::generator::word_pairs;
    use crate::preamble::Version;

    fn read_all(bytes: &[u8], n: usize) -> Result<Vec<u64>> {
        let mut body = Body::new(bytes, 0, Version::One);
        let symbols = read(&mut body, n as u64, 64, &Decoder::default())?;
        body.finish()?;
        Ok(symbols)
    }

    #[test]
    fn writers_round_trip_at_every_width() {
        for width in 0..=64 {
            for n in [1, 2, 7, 300, 5000] {
                let even = |random: u64| random.checked_shr(64 - width).unwrap_or(0);
                let skewed = |random: u64| even(random) >> (random % 64);
                let randoms = || word_pairs(width.into()).take(n);
                for symbols in [
                    randoms().map(even).collect::<Vec<_>>(),
                    randoms().map(skewed).collect(),
                ] {
                    for write in [none::write, rans::write] {
                        let mut bytes = Vec::new();
                        write(&mut bytes, &symbols);
                        assert_eq!(read_all(&bytes, n).as_ref(), Ok(&symbols));
                    }
                }
            }
        }
    }

    #[test]
    fn rans_comes_close_to_the_entropy() {
        // A geometric distribution with an entropy of two bits a symbol.
        let symbols: Vec<u64> = word_pairs(1)
            .take(40_000)
            .map(|r| r.trailing_zeros().into())
            .collect();
        let mut bytes = Vec::new();
        rans::write(&mut bytes, &symbols);
        assert!(bytes.len() < 10_150, "{}", bytes.len());
    }

    #[test]
    fn rice_reads_short_and_escaped_symbols() {
        assert_eq!(read_all(&[RICE, 4, 1, 1, 0b11_1100], 2), Ok(vec![5, 1]));
        assert_eq!(read_all(&[RICE, 8, 0, 4, 0, 0, 0, 200], 1), Ok(vec![200]));
        assert_eq!(read_all(&[RICE, 1, 0, 1, 0b100], 1), Err(Refusal::Symbol));
        let wraps_to_zero = [RICE, 64, 64, 9, 0b10, 0, 0, 0, 0, 0, 0, 0, 0];
        assert_eq!(read_all(&wraps_to_zero, 1), Err(Refusal::Symbol));
    }
}
