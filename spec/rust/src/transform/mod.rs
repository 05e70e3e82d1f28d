//! Section 10: transforms.

mod dct;
mod rotate;

use crate::body::Body;
use crate::real::Real;
use crate::refusal::{require, Refusal, Result};

#[derive(Clone, Copy)]
pub enum Transform {
    Dct { tile: usize },
    Rotate { order: u32, seed: u64 },
}

impl Transform {
    pub fn read(body: &mut Body) -> Result<Self> {
        match body.u8()? {
            0 => {
                let tile = body.varint()?;
                require((1..=256).contains(&tile), Refusal::TransformSize)?;
                Ok(Transform::Dct {
                    tile: tile as usize,
                })
            }
            1 => {
                let order = body.u8()?.into();
                require(order <= 20, Refusal::TransformSize)?;
                Ok(Transform::Rotate {
                    order,
                    seed: body.unsigned(8)?,
                })
            }
            _ => Err(Refusal::Transform),
        }
    }

    /// Applies the inverse, then `clamp`. `sum` is not empty, since its tensor has a segment.
    pub fn invert<W: Real>(self, sum: &mut [W], shape: &[u64]) -> Result<()> {
        match self {
            Transform::Dct { tile } => {
                let rows = if shape.len() < 2 {
                    1
                } else {
                    shape[0] as usize
                };
                dct::invert(sum, rows, tile)?;
            }
            Transform::Rotate { order, seed } => rotate::invert(sum, order, seed),
        }
        sum.iter_mut().for_each(|value| *value = value.clamped());
        Ok(())
    }
}
