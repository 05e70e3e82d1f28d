//! Writing a message.

use crate::block::{affine, raw, ValueBlock};
use crate::flags::{LAYERS_SHIFT, SPARSE};
use crate::layer::LayerKind;
use crate::positions::{self, IndexEncoding};
use crate::preamble::Version;
use crate::record::{Kind, RecordWriter, MAX_BODY_BYTES};
use crate::segment::Segment;
use crate::tensor::element_count;
use crate::{varint, Affine, Dtype, Structure};
use std::collections::HashSet;
use std::fmt;
use std::ops::Range;

/// No entry takes 32 bytes, so a segment fills less than half a record.
const SEGMENT_ENTRIES: usize = 1 << 18;
/// Leaves room for the first segment, which shares a record with the name.
const MAX_NAME_BYTES: usize = 1 << 22;

/// Input that cannot be encoded. The encoder is left as it was before the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EncodeError {
    /// This index is given more than once.
    RepeatedIndex(u64),
    /// This index is not below the number of elements.
    IndexOutOfRange(u64),
    /// The value at this place in the input is an infinity or NaN.
    NotFinite(usize),
    /// The bool at this place in the input is neither 0 nor 1.
    NotBool(usize),
    /// The data does not fit the shape, or the values do not fit the indices.
    Length {
        /// The length that the slice should have.
        expected: u64,
        /// The length that it has.
        found: usize,
    },
    /// The rank is above 255, or the tensor would take 2^63 bytes or more.
    Shape,
    /// This number of bits in a code is not from 1 to 16.
    Bits(u32),
    /// A name is given, but the message is not a mapping.
    NameUnexpected,
    /// The mapping already has this name.
    NameRepeated,
    /// The name or the metadata is too long for a record.
    TooLong,
    /// A [`Structure::Single`] message would not have exactly one tensor.
    Single,
    /// This dtype is not in version 1, which is all that the encoder writes.
    DtypeTooNew(Dtype),
}

impl fmt::Display for EncodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RepeatedIndex(index) => write!(f, "index {index} is repeated"),
            Self::IndexOutOfRange(index) => write!(f, "index {index} is outside the tensor"),
            Self::NotFinite(place) => write!(f, "value {place} is not finite"),
            Self::NotBool(place) => write!(f, "bool {place} is neither 0 nor 1"),
            Self::Length { expected, found } => {
                write!(f, "the input has length {found}, but needs {expected}")
            }
            Self::Shape => write!(f, "the shape has too many dimensions or elements"),
            Self::Bits(bits) => write!(f, "a code has 1 to 16 bits, not {bits}"),
            Self::NameUnexpected => write!(f, "only a mapping has names"),
            Self::NameRepeated => write!(f, "the name is already in use"),
            Self::TooLong => write!(f, "the name or metadata is too long for a record"),
            Self::Single => write!(f, "the structure calls for exactly one tensor"),
            Self::DtypeTooNew(dtype) => {
                write!(f, "version 1 of the format has no {}", dtype.name())
            }
        }
    }
}

impl std::error::Error for EncodeError {}

type Result<T> = std::result::Result<T, EncodeError>;

/// Builds a version 1 message, one tensor at a time. Names are `""` unless the message is a mapping.
#[derive(Debug)]
pub struct Encoder {
    structure: Structure,
    records: RecordWriter,
    tensors: u64,
    names: HashSet<String>,
}

/// A tensor of one layer, as the encoder writes them all.
struct Layout<'a> {
    name: &'a str,
    dtype: Dtype,
    shape: &'a [u64],
    elements: u64,
    value_block: ValueBlock,
    /// Ascending positions, or `None` for a dense tensor.
    positions: Option<&'a [u64]>,
}

impl<'a> Layout<'a> {
    fn dense(
        name: &'a str,
        dtype: Dtype,
        shape: &'a [u64],
        value_block: ValueBlock,
    ) -> Result<Self> {
        if dtype.since() > Version::One {
            return Err(EncodeError::DtypeTooNew(dtype));
        }
        let elements = element_count(shape, dtype)
            .filter(|_| shape.len() <= u8::MAX.into())
            .ok_or(EncodeError::Shape)?;
        Ok(Layout {
            name,
            dtype,
            shape,
            elements,
            value_block,
            positions: None,
        })
    }

    fn entries(&self) -> usize {
        self.positions.map_or(self.elements as usize, <[u64]>::len)
    }

    /// Writes the fields between the tensor's number and its first segment.
    fn write_header(&self, body: &mut Vec<u8>) {
        varint::write(body, self.name.len() as u64);
        body.extend(self.name.as_bytes());
        body.extend([self.dtype as u8, self.shape.len() as u8]);
        for &dimension in self.shape {
            varint::write(body, dimension);
        }
        let flags = if self.positions.is_some() { SPARSE } else { 0 };
        let kind = match self.value_block {
            ValueBlock::Raw => LayerKind::Replace,
            _ => LayerKind::Add,
        };
        // A layer needs a segment and a segment needs a value, so no entries means no layer.
        match self.entries() {
            0 => body.push(flags),
            _ => body.extend([flags | 1 << LAYERS_SHIFT, kind as u8]),
        }
    }

    /// Writes a segment up to its values. The ranges tile the tensor.
    fn write_segment(&self, body: &mut Vec<u8>, entries: Range<usize>) {
        let boundary = |entry: usize| match self.positions {
            Some(listed) if entry > 0 => listed.get(entry).copied().unwrap_or(self.elements),
            _ => entry as u64,
        };
        let start = boundary(entries.start);
        let segment = Segment {
            layer: 0,
            last: entries.end == self.entries(),
            index_encoding: self
                .positions
                .map_or(IndexEncoding::Dense, |_| IndexEncoding::Delta),
            value_block: self.value_block,
            start,
            span: boundary(entries.end) - start,
            count: entries.len() as u64,
        };
        segment.write(body, self.elements);
        if let Some(listed) = self.positions {
            positions::write_delta(body, start, &listed[entries]);
        }
    }
}

impl Encoder {
    /// Starts a message.
    pub fn new(structure: Structure) -> Self {
        Encoder {
            structure,
            records: RecordWriter::new(Version::One, structure),
            tensors: 0,
            names: HashSet::new(),
        }
    }

    /// Starts a message with metadata, which should be one MessagePack map.
    pub fn with_metadata(structure: Structure, metadata: &[u8]) -> Result<Self> {
        if metadata.len() > MAX_BODY_BYTES {
            return Err(EncodeError::TooLong);
        }
        let mut encoder = Encoder::new(structure);
        encoder.records.write(Kind::Metadata, metadata);
        Ok(encoder)
    }

    /// Adds a dense tensor bit for bit, infinities and NaNs included.
    ///
    /// `data` holds the elements, little-endian and in C order.
    pub fn raw(&mut self, name: &str, dtype: Dtype, shape: &[u64], data: &[u8]) -> Result<()> {
        let layout = Layout::dense(name, dtype, shape, ValueBlock::Raw)?;
        let size = dtype.size();
        require_length(data.len(), layout.elements * size as u64)?;
        if dtype == Dtype::Bool {
            if let Some(place) = data.iter().position(|&byte| byte > 1) {
                return Err(EncodeError::NotBool(place));
            }
        }
        self.write_tensor(&layout, |body, entries| {
            raw::write(body, dtype, &data[entries.start * size..entries.end * size]);
        })
    }

    /// Adds a dense float32 tensor, quantized and coded with rANS.
    pub fn affine(
        &mut self,
        name: &str,
        shape: &[u64],
        values: &[f32],
        affine: Affine,
    ) -> Result<()> {
        let layout = Layout::dense(name, Dtype::Float32, shape, ValueBlock::Affine)?;
        require_length(values.len(), layout.elements)?;
        require_quantizable(values, affine)?;
        self.write_tensor(&layout, |body, entries| {
            affine::write(body, &values[entries], affine)
        })
    }

    /// Adds a sparse float32 tensor: delta indices and quantized values, both coded with rANS.
    ///
    /// `indices` are flat positions in C order, and need not be sorted.
    pub fn sparse(
        &mut self,
        name: &str,
        shape: &[u64],
        indices: &[u64],
        values: &[f32],
        affine: Affine,
    ) -> Result<()> {
        let mut layout = Layout::dense(name, Dtype::Float32, shape, ValueBlock::Affine)?;
        require_length(values.len(), indices.len() as u64)?;
        require_quantizable(values, affine)?;
        if let Some(&index) = indices.iter().find(|&&index| index >= layout.elements) {
            return Err(EncodeError::IndexOutOfRange(index));
        }
        let mut entries: Vec<_> = indices
            .iter()
            .copied()
            .zip(values.iter().copied())
            .collect();
        entries.sort_unstable_by_key(|&(index, _)| index);
        let (positions, values): (Vec<u64>, Vec<f32>) = entries.into_iter().unzip();
        if let Some(pair) = positions.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(EncodeError::RepeatedIndex(pair[0]));
        }
        layout.positions = Some(&positions);
        self.write_tensor(&layout, |body, entries| {
            affine::write(body, &values[entries], affine)
        })
    }

    /// Ends the message and returns its bytes.
    pub fn finish(mut self) -> Result<Vec<u8>> {
        if self.structure == Structure::Single && self.tensors != 1 {
            return Err(EncodeError::Single);
        }
        let mut body = Vec::new();
        varint::write(&mut body, self.tensors);
        varint::write(&mut body, self.records.bytes.len() as u64);
        self.records.write(Kind::End, &body);
        Ok(self.records.bytes)
    }

    fn write_tensor(
        &mut self,
        layout: &Layout,
        write_values: impl Fn(&mut Vec<u8>, Range<usize>),
    ) -> Result<()> {
        self.claim(layout.name)?;
        let total = layout.entries();
        // A tensor with no entries still has its tensor record.
        for first in (0..total.max(1)).step_by(SEGMENT_ENTRIES) {
            let mut body = Vec::new();
            varint::write(&mut body, self.tensors);
            if first == 0 {
                layout.write_header(&mut body);
            }
            if total > 0 {
                let entries = first..total.min(first + SEGMENT_ENTRIES);
                layout.write_segment(&mut body, entries.clone());
                write_values(&mut body, entries);
            }
            self.records.write(
                if first == 0 {
                    Kind::Tensor
                } else {
                    Kind::Segment
                },
                &body,
            );
        }
        self.tensors += 1;
        Ok(())
    }

    /// Takes the next place in the structure for a tensor of this name.
    fn claim(&mut self, name: &str) -> Result<()> {
        match self.structure {
            Structure::Mapping if name.len() > MAX_NAME_BYTES => Err(EncodeError::TooLong),
            Structure::Mapping => self
                .names
                .insert(name.to_owned())
                .then_some(())
                .ok_or(EncodeError::NameRepeated),
            _ if !name.is_empty() => Err(EncodeError::NameUnexpected),
            Structure::Single if self.tensors > 0 => Err(EncodeError::Single),
            _ => Ok(()),
        }
    }
}

fn require_length(found: usize, expected: u64) -> Result<()> {
    if found as u64 != expected {
        return Err(EncodeError::Length { expected, found });
    }
    Ok(())
}

pub fn require_finite(values: &[f32]) -> Result<()> {
    match values.iter().position(|value| !value.is_finite()) {
        Some(place) => Err(EncodeError::NotFinite(place)),
        None => Ok(()),
    }
}

fn require_quantizable(values: &[f32], affine: Affine) -> Result<()> {
    if !(1..=affine::CODE_BITS).contains(&affine.bits) {
        return Err(EncodeError::Bits(affine.bits));
    }
    require_finite(values)
}
