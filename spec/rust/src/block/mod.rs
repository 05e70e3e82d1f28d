//! Section 8: value blocks.

pub mod affine;
mod grid;
mod lowrank;
pub mod raw;
pub mod steps;
mod table;

use crate::body::Body;
use crate::preamble::Version;
use crate::real::Real;
use crate::refusal::{require, Refusal, Result};
use crate::segment::Segment;
use crate::{Decoder, MAX_ENTRIES};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ValueBlock {
    Raw = 0,
    Affine = 1,
    Table = 2,
    Grid = 3,
    Lowrank = 4,
    Steps = 5,
}

impl ValueBlock {
    pub fn from_id(id: u8, version: Version) -> Result<Self> {
        use ValueBlock::*;
        let all = [Raw, Affine, Table, Grid, Lowrank, Steps];
        all.get(usize::from(id))
            .copied()
            .filter(|&block| block != Steps || version >= Version::Two)
            .ok_or(Refusal::ValueBlock)
    }
}

/// Hands each value of an `add` segment to `emit`, with its number, in order.
///
/// Values are not collected, because a `lowrank` block can be as large as its tensor.
pub fn read_reals<W: Real>(
    body: &mut Body,
    segment: &Segment,
    decoder: &Decoder,
    emit: impl FnMut(usize, W),
) -> Result<()> {
    let count = segment.count;
    match segment.value_block {
        ValueBlock::Raw => raw::read_reals(body, count, decoder, emit),
        ValueBlock::Affine => affine::read(body, count, decoder, emit),
        ValueBlock::Table => table::read(body, count, decoder, emit),
        ValueBlock::Grid => grid::read(body, count, decoder, emit),
        ValueBlock::Lowrank => lowrank::read(body, count, decoder, emit),
        ValueBlock::Steps => Err(Refusal::BlockUse),
    }
}

/// Returns the values in a group, and the number of groups.
fn read_group(body: &mut Body, count: u64) -> Result<(usize, u64)> {
    let group = body.varint()?;
    require(group <= MAX_ENTRIES, Refusal::Group)?;
    let group = if group == 0 { count } else { group };
    Ok((group as usize, count.div_ceil(group)))
}
