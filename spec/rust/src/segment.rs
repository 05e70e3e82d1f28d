//! Section 6: the fields of a segment that come before its positions.

use crate::block::ValueBlock;
use crate::body::Body;
use crate::header::TensorHeader;
use crate::layer::LayerKind;
use crate::positions::IndexEncoding;
use crate::refusal::{require, Refusal, Result};
use crate::{varint, MAX_ENTRIES, MAX_SPAN};

const LAYER: u8 = 0x0F;
const UNASSIGNED: u8 = 0x30;
const WHOLE: u8 = 0x40;
const LAST: u8 = 0x80;

#[derive(Clone, Copy)]
pub struct Segment {
    pub layer: usize,
    pub last: bool,
    pub index_encoding: IndexEncoding,
    pub value_block: ValueBlock,
    pub start: u64,
    pub span: u64,
    pub count: u64,
}

impl Segment {
    pub fn read(body: &mut Body, tensor: &TensorHeader, previous: Option<Segment>) -> Result<Self> {
        let head = body.u8()?;
        require(head & UNASSIGNED == 0, Refusal::SegmentFlags)?;
        let layer = usize::from(head & LAYER);
        let kind = *tensor.layers.get(layer).ok_or(Refusal::SegmentLayer)?;

        let index_encoding = IndexEncoding::from_id(body.u8()?, body.version)?;
        let dense = index_encoding == IndexEncoding::Dense;
        require(!(dense && tensor.sparse), Refusal::SparseFlag)?;

        let value_block = ValueBlock::from_id(body.u8()?, body.version)?;
        let lowrank = value_block == ValueBlock::Lowrank;
        let exponent = index_encoding == IndexEncoding::Exponent;
        let usable = match value_block {
            ValueBlock::Raw => !exponent,
            ValueBlock::Affine | ValueBlock::Table | ValueBlock::Grid => {
                kind == LayerKind::Add && !exponent
            }
            ValueBlock::Lowrank => kind == LayerKind::Add && dense,
            ValueBlock::Steps => kind == LayerKind::Offset && tensor.patch().is_some() && exponent,
        };
        require(usable, Refusal::BlockUse)?;

        let (start, span) = match head & WHOLE {
            0 => (body.varint()?, body.varint()?),
            _ => (0, tensor.elements),
        };
        let inside = start
            .checked_add(span)
            .is_some_and(|end| end <= tensor.elements);
        require(span >= 1 && inside, Refusal::SegmentRange)?;
        if let Some(patch) = tensor.patch() {
            let in_one_part = patch.part_of(start) == patch.part_of(start + span - 1);
            require(in_one_part, Refusal::SegmentRange)?;
        }
        let in_order = previous.is_none_or(|p| (layer, start) >= (p.layer, p.start + p.span));
        require(in_order, Refusal::SegmentOrder)?;
        if index_encoding.uses_bitmap() {
            require(span <= MAX_SPAN, Refusal::SegmentSpan)?;
        }

        let count = if dense { span } else { body.varint()? };
        let allowed = (1..=span).contains(&count) && (lowrank || count <= MAX_ENTRIES);
        require(allowed, Refusal::SegmentCount)?;
        let last = head & LAST != 0;
        Ok(Segment {
            layer,
            last,
            index_encoding,
            value_block,
            start,
            span,
            count,
        })
    }

    /// `elements` is the tensor's `d`.
    pub fn write(&self, out: &mut Vec<u8>, elements: u64) {
        let whole = self.span == elements;
        let head = self.layer as u8 | (u8::from(whole) * WHOLE) | (u8::from(self.last) * LAST);
        out.extend([head, self.index_encoding as u8, self.value_block as u8]);
        if !whole {
            varint::write(out, self.start);
            varint::write(out, self.span);
        }
        if self.index_encoding != IndexEncoding::Dense {
            varint::write(out, self.count);
        }
    }
}
