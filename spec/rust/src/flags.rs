//! Section 5: the flags of a tensor, and their extension.

use crate::body::Body;
use crate::preamble::Version;
use crate::refusal::{require, Refusal, Result};
use crate::Limits;

pub const SPARSE: u8 = 1;
const BASED: u8 = 2;
const TRANSFORMED: u8 = 4;
const EXTENDED: u8 = 8;
pub const LAYERS_SHIFT: u8 = 4;

const CHECKS: u8 = 3;
const TIED: u8 = 4;
const SHARED: u8 = 8;
const PART_ORDER_SHIFT: u8 = 4;
const UNASSIGNED: u8 = 0x80;

/// The value of `checks` that makes a tensor a patch.
pub const PATCH: u8 = 2;

#[derive(Clone, Copy)]
pub struct Flags {
    pub sparse: bool,
    pub based: bool,
    pub transformed: bool,
    pub layers: u8,
    pub checks: u8,
    pub tied: bool,
    pub shared: bool,
    pub part_order: u8,
}

impl Flags {
    pub fn read(body: &mut Body, limits: &Limits) -> Result<Self> {
        let first = body.u8()?;
        let mut extension = 0;
        if first & EXTENDED != 0 {
            require(body.version >= Version::Two, Refusal::TensorFlags)?;
            extension = body.u8()?;
            let assigned = extension & UNASSIGNED == 0 && extension & CHECKS <= PATCH;
            require(assigned, Refusal::TensorFlags)?;
        }
        let flags = Flags {
            sparse: first & SPARSE != 0,
            based: first & BASED != 0,
            transformed: first & TRANSFORMED != 0,
            layers: first >> LAYERS_SHIFT,
            checks: extension & CHECKS,
            tied: extension & TIED != 0,
            shared: extension & SHARED != 0,
            part_order: extension >> PART_ORDER_SHIFT,
        };
        require(
            !flags.tied || (first, extension) == (EXTENDED, TIED),
            Refusal::Tie,
        )?;
        require(
            u64::from(flags.layers) <= limits.max_layers,
            Refusal::LimitLayers,
        )?;
        require(
            !flags.sparse || first & (BASED | TRANSFORMED) == 0,
            Refusal::SparseFlag,
        )?;
        match flags.checks {
            0 => require(flags.part_order == 0, Refusal::Checks)?,
            _ => require(flags.based, Refusal::Checks)?,
        }
        require(
            flags.checks != PATCH || flags.layers == 1,
            Refusal::LayerUse,
        )?;
        Ok(flags)
    }
}
