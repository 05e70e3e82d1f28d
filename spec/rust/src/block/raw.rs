//! Section 8.1: `raw`.

use crate::body::Body;
use crate::real::Real;
use crate::refusal::{require, Refusal, Result};
use crate::varint::{little_endian, store_little_endian};
use crate::{memory, stream, Decoder, Dtype};
use std::borrow::Cow;

const PLANES: u8 = 0x80;

/// Returns the stored dtype, which the layer must allow, and the elements.
pub fn read<'a>(
    body: &mut Body<'a>,
    count: u64,
    decoder: &Decoder,
    allowed: impl Fn(Dtype) -> bool,
) -> Result<(Dtype, Cow<'a, [u8]>)> {
    let form = body.u8()?;
    let stored = Dtype::from_id(form & !PLANES, body.version)?;
    require(allowed(stored), Refusal::RawDtype)?;
    let elements = match form & PLANES {
        0 => Cow::Borrowed(body.bytes(count * stored.size() as u64)?),
        _ => Cow::Owned(join_planes(body, count, stored, decoder)?),
    };
    require(
        stored != Dtype::Bool || elements.iter().all(|&b| b <= 1),
        Refusal::Bool,
    )?;
    Ok((stored, elements))
}

pub fn read_reals<W: Real>(
    body: &mut Body,
    count: u64,
    decoder: &Decoder,
    mut emit: impl FnMut(usize, W),
) -> Result<()> {
    let widens = |stored: Dtype| stored.is_float() && stored.size() <= W::DTYPE.size();
    let (stored, elements) = read(body, count, decoder, widens)?;
    for (i, element) in elements.chunks_exact(stored.size()).enumerate() {
        emit(
            i,
            W::widen(stored, little_endian(element)).ok_or(Refusal::NotFinite)?,
        );
    }
    Ok(())
}

fn join_planes(body: &mut Body, count: u64, stored: Dtype, decoder: &Decoder) -> Result<Vec<u8>> {
    let size = stored.size();
    let mut elements = memory::filled(0, count as usize * size)?;
    read_planes(body, &mut elements, size, decoder)?;
    if stored.is_float() && size >= 2 {
        for element in elements.chunks_exact_mut(size) {
            let top = &mut element[size - 2..];
            let restored = (little_endian(top) as u16).rotate_right(1);
            store_little_endian(top, restored.into());
        }
    }
    Ok(elements)
}

/// Fills `elements`, which is not empty, from one stream for each byte of an element.
pub fn read_planes(
    body: &mut Body,
    elements: &mut [u8],
    size: usize,
    decoder: &Decoder,
) -> Result<()> {
    for byte in 0..size {
        let plane = stream::read(body, (elements.len() / size) as u64, 8, decoder)?;
        for (element, symbol) in elements.chunks_exact_mut(size).zip(plane) {
            element[byte] = symbol as u8;
        }
    }
    Ok(())
}

pub fn write(out: &mut Vec<u8>, stored: Dtype, elements: &[u8]) {
    out.push(stored as u8);
    out.extend(elements);
}
