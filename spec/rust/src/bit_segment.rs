//! Sections 5.2 and 6: a segment of a `replace` or `offset` layer.

use crate::block::{raw, steps};
use crate::body::Body;
use crate::exponent::Classes;
use crate::header::TensorHeader;
use crate::layer::LayerKind;
use crate::positions::{IndexEncoding, Positions};
use crate::refusal::{Refusal, Result};
use crate::segment::Segment;
use crate::varint::{little_endian, store_little_endian, unzigzag};
use crate::Decoder;
use std::borrow::Cow;

/// A segment whose fields have been read, with no look at the base yet.
pub struct BitSegment<'a> {
    replace: bool,
    size: usize,
    index: Index<'a>,
    values: Cow<'a, [u8]>,
}

enum Index<'a> {
    Listed(Positions),
    Exponent {
        classes: Box<Classes>,
        start: u64,
        /// The base's elements in the segment's range.
        range: &'a [u8],
    },
}

impl<'a> BitSegment<'a> {
    pub fn read<'m: 'a>(
        body: &mut Body<'m>,
        segment: &Segment,
        tensor: &TensorHeader<'a>,
        decoder: &Decoder,
    ) -> Result<Self> {
        let size = tensor.dtype.size();
        let replace = tensor.layers[segment.layer] == LayerKind::Replace;
        let (index, values) = if segment.index_encoding == IndexEncoding::Exponent {
            let classes = Box::new(Classes::read(body, segment.count, decoder)?);
            let values = steps::read(body, &classes, size, decoder)?;
            let base = tensor.base.ok_or(Refusal::BaseTensor)?;
            let start = segment.start;
            let range = &base[start as usize * size..][..segment.span as usize * size];
            (
                Index::Exponent {
                    classes,
                    start,
                    range,
                },
                values.into(),
            )
        } else {
            let positions = Positions::read(body, segment, decoder)?;
            let (_, values) = raw::read(body, segment.count, decoder, |stored| {
                if replace {
                    stored == tensor.dtype
                } else {
                    stored.is_unsigned() && stored.size() == size
                }
            })?;
            (Index::Listed(positions), values)
        };
        Ok(BitSegment {
            replace,
            size,
            index,
            values,
        })
    }

    /// Hands `emit` each position, in ascending order, with its value.
    pub fn visit(&self, mut emit: impl FnMut(u64, &[u8])) -> Result<()> {
        let size = self.size;
        match &self.index {
            Index::Listed(positions) => {
                for (i, value) in self.values.chunks_exact(size).enumerate() {
                    emit(positions.get(i), value);
                }
                Ok(())
            }
            Index::Exponent {
                classes,
                start,
                range,
            } => classes.locate(range, size, |distance, i| {
                emit(start + distance, &self.values[i * size..][..size]);
            }),
        }
    }

    /// Gives `value` its effect on `element`.
    pub fn apply(&self, value: &[u8], element: &mut [u8]) {
        if self.replace {
            element.copy_from_slice(value);
        } else {
            let bits = little_endian(element).wrapping_add_signed(unzigzag(little_endian(value)));
            store_little_endian(element, bits);
        }
    }
}
