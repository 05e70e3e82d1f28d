//! Sections 5.2 and 5.3: layer kinds, and building a tensor from its layers.

use crate::bit_segment::BitSegment;
use crate::block;
use crate::body::Body;
use crate::header::TensorHeader;
use crate::positions::Positions;
use crate::real::Real;
use crate::refusal::{require, Refusal, Result};
use crate::segment_reader::SegmentReader;
use crate::varint::{little_endian, store_little_endian};
use crate::{memory, Decoder, Dtype};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LayerKind {
    Replace = 0,
    Add = 1,
    Offset = 2,
}

pub fn read_kinds(body: &mut Body, count: u8, dtype: Dtype, based: bool) -> Result<Vec<LayerKind>> {
    let mut only_add = true;
    memory::generated(count.into(), |_| {
        let (kind, allowed) = match body.u8()? {
            0 => (LayerKind::Replace, true),
            1 => (LayerKind::Add, dtype.is_float() && only_add),
            2 => (
                LayerKind::Offset,
                based && !matches!(dtype, Dtype::Bool | Dtype::Complex128),
            ),
            _ => return Err(Refusal::LayerKind),
        };
        require(allowed, Refusal::LayerUse)?;
        only_add &= kind == LayerKind::Add;
        Ok(kind)
    })
}

/// Reads the segments of a tensor, and returns its elements.
pub fn build<W: Real>(
    segments: &mut SegmentReader,
    tensor: &TensorHeader,
    decoder: &Decoder,
) -> Result<Vec<u8>> {
    let size = tensor.dtype.size();
    let bytes = usize::try_from(tensor.bytes()).map_err(|_| memory::EXHAUSTED)?;
    if let (Some(checks), Some(base)) = (tensor.checks, tensor.base) {
        checks.compare_base(base)?;
    }
    let mut next = segments.next(tensor)?;

    // The `add` layers are always the first, so the sum is complete before the others begin.
    let mut sum = Vec::new();
    if tensor.layers.contains(&LayerKind::Add) {
        sum = memory::filled(W::ZERO, bytes / size)?;
    }
    while let Some(segment) = next.filter(|s| tensor.layers[s.layer] == LayerKind::Add) {
        let positions = Positions::read(segments.body(), &segment, decoder)?;
        block::read_reals(segments.body(), &segment, decoder, |i, value| {
            let total = &mut sum[positions.get(i) as usize];
            *total = (*total + value).clamped();
        })?;
        next = segments.next(tensor)?;
    }

    let mut elements = match tensor.base {
        Some(base) => memory::copied(base)?,
        None => memory::filled(0, bytes)?,
    };
    narrow_into(&mut elements, sum, tensor)?;
    while let Some(segment) = next {
        let values = BitSegment::read(segments.body(), &segment, tensor, decoder)?;
        values.visit(|position, value| {
            values.apply(value, &mut elements[position as usize * size..][..size]);
        })?;
        next = segments.next(tensor)?;
    }
    if let Some(patch) = tensor.patch() {
        patch.compare_result(patch.totals(&elements))?;
    }
    Ok(elements)
}

/// `sum` is empty if there is no `add` layer, and then the elements keep their bits.
fn narrow_into<W: Real>(elements: &mut [u8], mut sum: Vec<W>, tensor: &TensorHeader) -> Result<()> {
    if let Some(transform) = tensor.transform {
        transform.invert(&mut sum, &tensor.shape)?;
    }
    let dtype = tensor.dtype;
    for (element, mut value) in elements.chunks_exact_mut(dtype.size()).zip(sum) {
        if tensor.base.is_some() {
            let Some(base) = W::widen(dtype, little_endian(element)) else {
                continue;
            };
            value = (base + value).clamped();
        }
        store_little_endian(element, dtype.narrow(value.into()));
    }
    Ok(())
}
