//! Section 8.6: `steps`.

use super::raw;
use crate::body::Body;
use crate::exponent::Classes;
use crate::refusal::Result;
use crate::varint::{little_endian, store_little_endian};
use crate::{memory, Decoder};

/// Returns the values for the `offset` layer, of `size` bytes each, one class after another.
pub fn read(body: &mut Body, classes: &Classes, size: usize, decoder: &Decoder) -> Result<Vec<u8>> {
    let mut values = memory::filled(0, classes.counts().sum::<usize>() * size)?;
    let mut start = 0;
    for count in classes.counts().filter(|&count| count > 0) {
        raw::read_planes(body, &mut values[start..][..count * size], size, decoder)?;
        start += count * size;
    }
    for value in values.chunks_exact_mut(size) {
        store_little_endian(value, little_endian(value).wrapping_add(1));
    }
    Ok(values)
}
