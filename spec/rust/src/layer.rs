//! Sections 5.2 and 5.3: layer kinds, and building a tensor from its layers.

use crate::block::{self, raw};
use crate::body::Body;
use crate::positions::Positions;
use crate::real::Real;
use crate::record::{Kind, RecordReader};
use crate::refusal::{require, Refusal, Result};
use crate::segment::Segment;
use crate::tensor::TensorHeader;
use crate::varint::{little_endian, store_little_endian, unzigzag};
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

/// Reads the segments of a tensor whose header has just been read, and returns its elements.
pub fn build<W: Real>(
    records: &mut RecordReader,
    tensor: &TensorHeader,
    decoder: &Decoder,
) -> Result<Vec<u8>> {
    if tensor.layers.is_empty() {
        records.body.finish()?;
        return initial_elements(tensor);
    }
    let mut next = Some(Segment::read(&mut records.body, tensor, None)?);

    // The `add` layers are always the first, so the sum is complete before the others begin.
    let mut sum = Vec::new();
    if tensor.layers[0] == LayerKind::Add {
        sum = memory::filled(W::ZERO, tensor.elements as usize)?;
    }
    while let Some(segment) = next.filter(|s| tensor.layers[s.layer] == LayerKind::Add) {
        let positions = Positions::read(&mut records.body, &segment, decoder)?;
        block::read_reals(&mut records.body, &segment, decoder, |i, value| {
            let total = &mut sum[positions.get(i)];
            *total = (*total + value).clamped();
        })?;
        next = following(records, tensor, segment)?;
    }

    let mut elements = initial_elements(tensor)?;
    narrow_into(&mut elements, sum, tensor)?;
    while let Some(segment) = next {
        apply_bits(&mut elements, &mut records.body, &segment, tensor, decoder)?;
        next = following(records, tensor, segment)?;
    }
    Ok(elements)
}

fn initial_elements(tensor: &TensorHeader) -> Result<Vec<u8>> {
    match tensor.base {
        Some(elements) => memory::copied(elements),
        None => memory::filled(0, tensor.elements as usize * tensor.dtype.size()),
    }
}

/// Closes the record of `segment`, and opens the next unless it was the last.
fn following(
    records: &mut RecordReader,
    tensor: &TensorHeader,
    segment: Segment,
) -> Result<Option<Segment>> {
    records.body.finish()?;
    if segment.last {
        return Ok(None);
    }
    require(records.advance()? == Kind::Segment, Refusal::RecordOrder)?;
    require(
        records.body.varint()? == tensor.number,
        Refusal::TensorNumber,
    )?;
    Segment::read(&mut records.body, tensor, Some(segment)).map(Some)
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

/// Applies a segment of a `replace` or `offset` layer.
fn apply_bits(
    elements: &mut [u8],
    body: &mut Body,
    segment: &Segment,
    tensor: &TensorHeader,
    decoder: &Decoder,
) -> Result<()> {
    let size = tensor.dtype.size();
    let replace = tensor.layers[segment.layer] == LayerKind::Replace;
    let positions = Positions::read(body, segment, decoder)?;
    let (_, values) = raw::read(body, segment.count, decoder, |stored| {
        if replace {
            stored == tensor.dtype
        } else {
            stored.is_unsigned() && stored.size() == size
        }
    })?;
    for (i, value) in values.chunks_exact(size).enumerate() {
        let element = &mut elements[positions.get(i) * size..][..size];
        if replace {
            element.copy_from_slice(value);
        } else {
            let bits = little_endian(element).wrapping_add_signed(unzigzag(little_endian(value)));
            store_little_endian(element, bits);
        }
    }
    Ok(())
}
