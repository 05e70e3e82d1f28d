//! Section 5.4: parts and their checks.

use crate::body::Body;
use crate::flags::{Flags, PATCH};
use crate::refusal::{require, Refusal, Result};
use crate::varint::little_endian;
use crate::{memory, Dtype};

/// The words that share an outer factor.
const BLOCK_WORDS: usize = 1024;

const INNER: [u32; BLOCK_WORDS] = {
    let mut factors = [0; BLOCK_WORDS];
    let mut j = 0;
    while j < BLOCK_WORDS {
        factors[j] = (mix(j as u64) >> 32) as u32 | 1;
        j += 1;
    }
    factors
};

const fn mix(n: u64) -> u64 {
    let z = (n + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ z >> 31
}

fn outer(block: usize) -> u64 {
    mix((BLOCK_WORDS + block) as u64) | 1
}

pub fn total(part: &[u8]) -> u64 {
    let blocks = part.chunks(4 * BLOCK_WORDS).enumerate();
    blocks.fold(0, |total: u64, (block, bytes)| {
        let (words, rest) = bytes.as_chunks();
        let sum = words
            .iter()
            .zip(&INNER)
            .fold(0, |sum: u64, (&word, &inner)| {
                sum.wrapping_add(u64::from(u32::from_le_bytes(word)) * u64::from(inner))
            });
        let padded = INNER
            .get(words.len())
            .map_or(0, |&inner| little_endian(rest) * u64::from(inner));
        total.wrapping_add(sum.wrapping_add(padded).wrapping_mul(outer(block)))
    })
}

/// What `bytes` add to the total of a part in which they start at `offset`.
fn share(offset: usize, bytes: &[u8]) -> u64 {
    (offset..).zip(bytes).fold(0, |total: u64, (at, &byte)| {
        let (j, word) = (at / 4, u64::from(byte) << (8 * (at % 4)));
        let term = word * u64::from(INNER[j % BLOCK_WORDS]);
        total.wrapping_add(term.wrapping_mul(outer(j / BLOCK_WORDS)))
    })
}

/// The check, as it is stored.
pub fn check(total: u64) -> [u8; 4] {
    ((total >> 32) as u32).to_le_bytes()
}

/// The checks that a tensor record gives, one for each part.
#[derive(Clone, Copy)]
pub struct Checks<'a> {
    /// A part has 2 to this power of elements.
    part_bits: u8,
    element_size: usize,
    base: &'a [[u8; 4]],
    results: Option<&'a [[u8; 4]]>,
}

impl<'a> Checks<'a> {
    pub fn read(
        body: &mut Body<'a>,
        flags: Flags,
        elements: u64,
        dtype: Dtype,
    ) -> Result<Option<Self>> {
        if flags.checks == 0 {
            return Ok(None);
        }
        let part_bits = 3 * (flags.part_order + 1);
        let length = 4 * elements.div_ceil(1 << part_bits);
        let mut read = || body.bytes(length).map(|bytes| bytes.as_chunks().0);
        Ok(Some(Checks {
            part_bits,
            element_size: dtype.size(),
            base: read()?,
            results: (flags.checks == PATCH).then(read).transpose()?,
        }))
    }

    pub fn has_results(&self) -> bool {
        self.results.is_some()
    }

    pub fn part_of(&self, position: u64) -> usize {
        (position >> self.part_bits) as usize
    }

    fn part_bytes(&self) -> usize {
        self.element_size << self.part_bits
    }

    pub fn totals<'e>(&self, elements: &'e [u8]) -> impl Iterator<Item = u64> + 'e {
        elements.chunks(self.part_bytes()).map(total)
    }

    pub fn compare_base(&self, elements: &[u8]) -> Result<()> {
        let found = self.totals(elements).map(check);
        require(found.eq(self.base.iter().copied()), Refusal::BaseCheck)
    }

    pub fn compare_result(&self, totals: impl Iterator<Item = u64>) -> Result<()> {
        let expected = self.results.unwrap_or_default().iter().copied();
        require(totals.map(check).eq(expected), Refusal::ResultCheck)
    }
}

/// The totals of the parts that the reader holds, from which those of a result follow.
pub struct Totals<'a> {
    checks: Checks<'a>,
    totals: Vec<u64>,
}

impl<'a> Totals<'a> {
    /// Compares the base checks. `in_place` also admits a part that has its result check.
    pub fn of_base(checks: Checks<'a>, elements: &[u8], in_place: bool) -> Result<Self> {
        let results = checks.results.filter(|_| in_place);
        let mut totals = memory::reserved(checks.base.len())?;
        for (part, total) in checks.totals(elements).enumerate() {
            let has = |stored: &[[u8; 4]]| stored[part] == check(total);
            require(
                has(checks.base) || results.is_some_and(has),
                Refusal::BaseCheck,
            )?;
            totals.push(total);
        }
        Ok(Totals { checks, totals })
    }

    /// Whether the part with this position was admitted for its result check alone.
    pub fn is_applied(&self, position: u64) -> bool {
        let part = self.checks.part_of(position);
        check(self.totals[part]) != self.checks.base[part]
    }

    /// Compares the result checks, if any. Each change is a position, its old element and its new.
    pub fn compare_result<'e>(
        mut self,
        changes: impl Iterator<Item = (u64, &'e [u8], &'e [u8])>,
    ) -> Result<()> {
        if !self.checks.has_results() {
            return Ok(());
        }
        for (position, old, new) in changes {
            let offset = position as usize * self.checks.element_size % self.checks.part_bytes();
            let total = &mut self.totals[self.checks.part_of(position)];
            *total = total
                .wrapping_sub(share(offset, old))
                .wrapping_add(share(offset, new));
        }
        self.checks.compare_result(self.totals.into_iter())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_specification() {
        assert_eq!(mix(0), 0xE220_A839_7B1D_CDAF);
        assert_eq!(check(total(b"123456789")), 0x3176_2D87u32.to_le_bytes());
        assert_eq!(check(total(&[0xFF; 5000])), 0x3485_134Fu32.to_le_bytes());
    }

    #[test]
    fn shares_add_up_to_the_total() {
        let bytes: Vec<u8> = (0..9001).map(|i| mix(i) as u8).collect();
        for size in [1, 2, 4, 16] {
            let shares = bytes
                .chunks(size)
                .enumerate()
                .map(|(i, e)| share(i * size, e));
            assert_eq!(shares.fold(0, u64::wrapping_add), total(&bytes));
        }
    }
}
