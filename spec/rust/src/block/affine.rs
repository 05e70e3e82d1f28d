//! Section 8.2: `affine`.

use crate::body::Body;
use crate::real::Real;
use crate::refusal::{require, Refusal, Result};
use crate::varint::{self, bitlen, unzigzag, zigzag};
use crate::{memory, stream, Decoder};

pub const CODE_BITS: u32 = 16;

/// How the encoder quantizes values.
///
/// The levels of a group are evenly spaced over its values and zero. Zero is exact, and no value
/// moves by more than half a step, apart from float32 rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Affine {
    /// Bits in a code, from 1 to 16. The default is 8.
    pub bits: u32,
    /// Values that share a scale; 0 means a whole segment. The default is 256.
    pub group: usize,
}

impl Default for Affine {
    fn default() -> Self {
        Affine {
            bits: 8,
            group: 256,
        }
    }
}

pub fn read<W: Real>(
    body: &mut Body,
    count: u64,
    decoder: &Decoder,
    mut emit: impl FnMut(usize, W),
) -> Result<()> {
    let zero_bits = 8 * W::DTYPE.size() as u32 - 1;
    let (group, groups) = super::read_group(body, count)?;
    let shared_zero = body.varint()?.checked_sub(1);
    require(
        shared_zero.is_none_or(|zero| bitlen(zero) <= zero_bits),
        Refusal::ZeroPoint,
    )?;
    let scales = body.reals::<W>(groups)?;
    let zero_points = match shared_zero {
        Some(zero) => memory::filled(zero, scales.len())?,
        None => stream::read(body, groups, zero_bits, decoder)?,
    };
    for (i, code) in stream::read(body, count, CODE_BITS, decoder)?
        .into_iter()
        .enumerate()
    {
        let steps = code as i64 - unzigzag(zero_points[i / group]);
        emit(i, W::from_integer(steps) * scales[i / group]);
    }
    Ok(())
}

/// `values` are finite, and there is at least one.
pub fn write(out: &mut Vec<u8>, values: &[f32], affine: Affine) {
    let one_group = affine.group == 0 || affine.group >= values.len();
    let group = if one_group {
        values.len()
    } else {
        affine.group
    };
    let top = f64::from((1u32 << affine.bits) - 1);

    let (mut scales, mut zero_points, mut codes) = (Vec::new(), Vec::new(), Vec::new());
    for values in values.chunks(group) {
        let low = f64::from(values.iter().copied().fold(0.0, f32::min));
        let high = f64::from(values.iter().copied().fold(0.0, f32::max));
        let scale = scale_at_least((high - low) / top);
        let step = f64::from(scale);
        let zero = (-low / step).round();
        let code = |&value| ((f64::from(value) / step).round() + zero).clamp(0.0, top) as u64;
        codes.extend(values.iter().map(code));
        zero_points.push(zigzag(zero as i64));
        scales.extend(scale.to_le_bytes());
    }

    let shared = zero_points.iter().all(|&zero| zero == zero_points[0]);
    varint::write(out, if one_group { 0 } else { group as u64 });
    varint::write(out, if shared { zero_points[0] + 1 } else { 0 });
    out.extend(scales);
    if !shared {
        stream::none::write(out, &zero_points);
    }
    stream::rans::write(out, &codes);
}

/// Rounds up so that the codes cover the range, and stays positive so that it can be divided by.
fn scale_at_least(exact: f64) -> f32 {
    let nearest = exact as f32;
    let too_small = f64::from(nearest) < exact || nearest == 0.0;
    if too_small {
        nearest.next_up()
    } else {
        nearest
    }
    .clamped()
}
