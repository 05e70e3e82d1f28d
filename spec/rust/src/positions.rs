//! Section 7: index encodings.

use crate::body::Body;
use crate::preamble::Version;
use crate::refusal::{require, Refusal, Result};
use crate::segment::Segment;
use crate::{generator, memory, stream, Decoder};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IndexEncoding {
    Dense = 0,
    Int32 = 1,
    Int64 = 2,
    Delta = 3,
    Bitmap = 4,
    Seeded = 5,
    Exponent = 6,
}

impl IndexEncoding {
    pub fn from_id(id: u8, version: Version) -> Result<Self> {
        use IndexEncoding::*;
        let all = [Dense, Int32, Int64, Delta, Bitmap, Seeded, Exponent];
        all.get(usize::from(id))
            .copied()
            .filter(|&encoding| encoding != Exponent || version >= Version::Two)
            .ok_or(Refusal::IndexEncoding)
    }

    /// Whether reading it takes a bit for each position in the range.
    pub fn uses_bitmap(self) -> bool {
        matches!(self, IndexEncoding::Bitmap | IndexEncoding::Seeded)
    }
}

/// The positions of a segment, all checked to lie in its range.
pub struct Positions {
    start: u64,
    /// Distances from `start`, or `None` for the whole range.
    listed: Option<Vec<u64>>,
}

impl Positions {
    pub fn read(body: &mut Body, segment: &Segment, decoder: &Decoder) -> Result<Self> {
        let Segment {
            start, span, count, ..
        } = *segment;
        let listed = match segment.index_encoding {
            IndexEncoding::Dense => {
                return Ok(Positions {
                    start,
                    listed: None,
                })
            }
            IndexEncoding::Int32 => stream::read(body, count, 32, decoder)?,
            IndexEncoding::Int64 => stream::read(body, count, 64, decoder)?,
            IndexEncoding::Delta => accumulate(stream::read(body, count, 64, decoder)?),
            IndexEncoding::Bitmap => {
                set_bits(&stream::read(body, span.div_ceil(8), 8, decoder)?, count)?
            }
            IndexEncoding::Seeded => set_bits(&draw(body.unsigned(8)?, span, count)?, count)?,
            // It goes only with `steps`, and the two are read together.
            IndexEncoding::Exponent => return Err(Refusal::BlockUse),
        };
        let ascending = listed.windows(2).all(|pair| pair[0] < pair[1]);
        require(
            ascending && listed.last().is_some_and(|&last| last < span),
            Refusal::Positions,
        )?;
        Ok(Positions {
            start,
            listed: Some(listed),
        })
    }

    /// The position of value `i`.
    pub fn get(&self, i: usize) -> u64 {
        self.start + self.listed.as_ref().map_or(i as u64, |listed| listed[i])
    }
}

/// Saturates, because a sum that wrapped could land back inside the range.
pub fn accumulate(mut gaps: Vec<u64>) -> Vec<u64> {
    let mut next = 0u64;
    for gap in &mut gaps {
        *gap = next.saturating_add(*gap);
        next = gap.saturating_add(1);
    }
    gaps
}

fn set_bits(bitmap: &[u64], count: u64) -> Result<Vec<u64>> {
    let set: u64 = bitmap.iter().map(|byte| u64::from(byte.count_ones())).sum();
    require(set == count, Refusal::Positions)?;
    let mut listed = memory::reserved(count as usize)?;
    for (i, &byte) in (0u64..).zip(bitmap) {
        listed.extend((0..8).filter(|j| byte >> j & 1 == 1).map(|j| 8 * i + j));
    }
    Ok(listed)
}

/// Floyd's method. Keeping the chosen set as a bitmap saves sorting it.
fn draw(seed: u64, span: u64, count: u64) -> Result<Vec<u64>> {
    let mut chosen = memory::filled(0u64, span.div_ceil(8) as usize)?;
    for (top, random) in (span - count..span).zip(generator::word_pairs(seed)) {
        let drawn = ((u128::from(random) * u128::from(top + 1)) >> 64) as usize;
        let taken = chosen[drawn / 8] >> (drawn % 8) & 1 == 1;
        let pick = if taken { top as usize } else { drawn };
        chosen[pick / 8] |= 1 << (pick % 8);
    }
    Ok(chosen)
}

/// Writes `delta` positions, which ascend from `start` or later.
pub fn write_delta(out: &mut Vec<u8>, start: u64, positions: &[u64]) {
    let lowest = std::iter::once(start).chain(positions.iter().map(|position| position + 1));
    let gaps: Vec<u64> = positions
        .iter()
        .zip(lowest)
        .map(|(position, low)| position - low)
        .collect();
    stream::rans::write(out, &gaps);
}
