//! Section 7.2: `exponent`.

use crate::body::Body;
use crate::positions::accumulate;
use crate::refusal::{require, Refusal, Result};
use crate::{memory, stream, Decoder};

const MAX_CLASSES: usize = 16;

/// The positions of a segment as members of classes, which only the base can locate.
pub struct Classes {
    class_of_key: [u8; 256],
    /// For each class, the ascending numbers of the members that are positions.
    members: Vec<Vec<u64>>,
}

impl Classes {
    pub fn read(body: &mut Body, count: u64, decoder: &Decoder) -> Result<Self> {
        let classes = usize::from(body.u8()?);
        require((1..=MAX_CLASSES).contains(&classes), Refusal::Classes)?;
        let mut class_of_key = [0; 256];
        let mut previous = 0;
        for class in 1..classes {
            let bound = body.u8()?;
            require(bound > previous, Refusal::Classes)?;
            class_of_key[bound.into()..].fill(class as u8);
            previous = bound;
        }
        let mut rest = count;
        let counts = memory::generated(classes, |class| {
            let taken = if class + 1 < classes {
                body.varint()?
            } else {
                rest
            };
            rest = rest.checked_sub(taken).ok_or(Refusal::Classes)?;
            Ok(taken)
        })?;
        let members = memory::generated(classes, |class| match counts[class] {
            0 => Ok(Vec::new()),
            n => stream::read(body, n, 24, decoder).map(accumulate),
        })?;
        Ok(Classes {
            class_of_key,
            members,
        })
    }

    pub fn counts(&self) -> impl Iterator<Item = usize> + '_ {
        self.members.iter().map(Vec::len)
    }

    /// Hands `emit` each position's distance from the start of the range, in ascending order,
    /// with the number of its value. `range` holds the base's elements.
    pub fn locate(
        &self,
        range: &[u8],
        size: usize,
        mut emit: impl FnMut(u64, usize),
    ) -> Result<()> {
        let mut first_value = [0; MAX_CLASSES];
        for class in 1..self.members.len() {
            first_value[class] = first_value[class - 1] + self.members[class - 1].len();
        }
        let (mut seen, mut found) = ([0; MAX_CLASSES], [0; MAX_CLASSES]);
        for (distance, element) in (0..).zip(range.chunks_exact(size)) {
            let class = usize::from(self.class_of_key[usize::from(key(element))]);
            if self.members[class].get(found[class]) == Some(&seen[class]) {
                emit(distance, first_value[class] + found[class]);
                found[class] += 1;
            }
            seen[class] += 1;
        }
        require(
            self.counts()
                .zip(found)
                .all(|(count, found)| count == found),
            Refusal::Positions,
        )
    }
}

/// The eight bits below the top one. A one-byte element has only seven, and a zero follows them.
fn key(element: &[u8]) -> u8 {
    let mut from_top = element.iter().rev().copied();
    from_top.next().unwrap_or(0) << 1 | from_top.next().unwrap_or(0) >> 7
}
