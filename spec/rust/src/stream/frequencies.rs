//! Section 9.3: the frequency tables of `rans`.

use super::token::Split;
use crate::bit_string::{BitReader, BitWriter};
use crate::refusal::{require, Refusal, Result};
use crate::varint::bitlen;

const MAX_RESOLUTION: u32 = 12;
const MAX_ZEROS: u32 = 12;

pub struct Frequencies {
    pub resolution: u32,
    /// By token. They sum to 2^resolution.
    pub freq: [u32; 256],
}

fn golomb_order(previous: u32) -> u32 {
    bitlen(previous.into()).saturating_sub(1)
}

impl Frequencies {
    pub fn read(side: &mut BitReader, split: Split, width: u32) -> Result<Self> {
        let resolution = side.read(4)? as u32;
        require(resolution <= MAX_RESOLUTION, Refusal::RansTable)?;
        let (first, last) = (side.read(8)? as u8, side.read(8)? as u8);
        require(
            first <= last && split.width(last) <= width,
            Refusal::RansTable,
        )?;

        let mut freq = [0; 256];
        let mut remainder = 1 << resolution;
        let mut previous = remainder / 8;
        for frequency in &mut freq[first.into()..last.into()] {
            let order = golomb_order(previous);
            let zeros = side.zeros(MAX_ZEROS + 1)?.ok_or(Refusal::RansTable)?;
            *frequency = (((1 << zeros) - 1) << order) + side.read(zeros + order)? as u32;
            require(*frequency < remainder, Refusal::RansTable)?;
            remainder -= *frequency;
            previous = *frequency;
        }
        freq[usize::from(last)] = remainder;
        Ok(Frequencies { resolution, freq })
    }

    /// Scales the frequencies up to a resolution that is no lower than their own.
    pub fn rescale(&mut self, resolution: u32) {
        self.freq = self
            .freq
            .map(|frequency| frequency << (resolution - self.resolution));
        self.resolution = resolution;
    }

    /// The specification's `cum`.
    pub fn cumulative(&self) -> [u32; 256] {
        let mut total = 0;
        self.freq.map(|frequency| {
            total += frequency;
            total - frequency
        })
    }

    /// A table in which every one of `tokens` has a slot. There is at least one token.
    pub fn fit(tokens: &[u8]) -> Self {
        let mut counts = [0u64; 256];
        for &token in tokens {
            counts[usize::from(token)] += 1;
        }
        let total = tokens.len() as u64;
        let resolution = bitlen(total).min(MAX_RESOLUTION);
        let mut freq = counts.map(|count| ((count << resolution) / total).max(count.min(1)) as u32);

        // Rounding misses the sum, so slots are moved where they change the coded size least.
        let worth = |token: usize, slots: u32| (counts[token] << 20) / (2 * u64::from(slots) + 1);
        loop {
            let sum: u32 = freq.iter().sum();
            let gainer = (0..256).max_by_key(|&t| worth(t, freq[t]));
            let loser = (0..256)
                .filter(|&t| freq[t] > 1)
                .min_by_key(|&t| worth(t, freq[t] - 1));
            match (gainer, loser) {
                (Some(token), _) if sum < 1 << resolution => freq[token] += 1,
                (_, Some(token)) if sum > 1 << resolution => freq[token] -= 1,
                _ => return Frequencies { resolution, freq },
            }
        }
    }

    pub fn write(&self, side: &mut BitWriter) {
        let first = self.freq.iter().position(|&f| f > 0).unwrap_or(0);
        let last = self.freq.iter().rposition(|&f| f > 0).unwrap_or(0);
        side.write(self.resolution.into(), 4);
        side.write(first as u64, 8);
        side.write(last as u64, 8);
        let mut previous = (1 << self.resolution) / 8;
        for &frequency in &self.freq[first..last] {
            let order = golomb_order(previous);
            let zeros = ((frequency >> order) + 1).ilog2();
            side.write(1 << zeros, zeros + 1);
            side.write(
                (frequency - (((1 << zeros) - 1) << order)).into(),
                zeros + order,
            );
            previous = frequency;
        }
    }
}
