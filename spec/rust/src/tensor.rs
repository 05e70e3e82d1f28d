//! Section 5: tensors and their records.

use crate::base::Base;
use crate::body::Body;
use crate::layer::{self, LayerKind};
use crate::record::RecordReader;
use crate::refusal::{require, Refusal, Result};
use crate::transform::Transform;
use crate::{memory, Decoder, Dtype, Structure};
use std::collections::HashSet;

pub const SPARSE: u8 = 1;
const BASED: u8 = 2;
const TRANSFORMED: u8 = 4;
const UNASSIGNED: u8 = 8;
pub const LAYERS_SHIFT: u8 = 4;

/// A dense tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// Empty unless the message is a mapping.
    pub name: String,
    /// The type of the elements.
    pub dtype: Dtype,
    /// The dimensions.
    pub shape: Vec<u64>,
    /// The elements, little-endian and in C order.
    pub data: Vec<u8>,
}

impl Tensor {
    /// The elements of a float32 tensor, or `None` for any other dtype.
    pub fn to_f32(&self) -> Option<Vec<f32>> {
        let elements = self.data.as_chunks().0.iter().copied();
        (self.dtype == Dtype::Float32).then(|| elements.map(f32::from_le_bytes).collect())
    }
}

/// The specification's `d`, or `None` if the shape breaks the `shape-size` rule.
pub fn element_count(shape: &[u64], dtype: Dtype) -> Option<u64> {
    let size = dtype.size() as u64;
    let bytes = shape.iter().try_fold(size, |bytes, &dimension| {
        bytes.checked_mul(dimension.max(1))
    })?;
    (bytes < 1 << 63).then(|| shape.iter().product())
}

/// The fields of a tensor record that come before its first segment.
pub struct TensorHeader<'a> {
    pub number: u64,
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    /// The specification's `d`. Times the element size, it is known to fit in a `usize`.
    pub elements: u64,
    pub sparse: bool,
    /// The elements of the base tensor, if this one is based.
    pub base: Option<&'a [u8]>,
    pub layers: Vec<LayerKind>,
    pub transform: Option<Transform>,
}

/// The tensors of a message so far, with what the next one is checked against.
pub struct Tensors<'a> {
    pub decoded: Vec<Tensor>,
    /// Set once a base record has been checked.
    pub base: Option<Base<'a>>,
    structure: Structure,
    names: HashSet<&'a str>,
    bytes_left: u64,
    decoder: &'a Decoder<'a>,
}

impl<'a> Tensors<'a> {
    pub fn new(structure: Structure, decoder: &'a Decoder<'a>) -> Self {
        Tensors {
            decoded: Vec::new(),
            base: None,
            structure,
            names: HashSet::new(),
            bytes_left: decoder.limits.max_bytes,
            decoder,
        }
    }

    /// Reads the current tensor record and the segment records that complete it.
    pub fn read(&mut self, records: &mut RecordReader<'a>) -> Result<()> {
        let header = self.read_header(&mut records.body)?;
        let data = match header.dtype {
            Dtype::Float64 => layer::build::<f64>(records, &header, self.decoder)?,
            _ => layer::build::<f32>(records, &header, self.decoder)?,
        };
        let mut name = String::new();
        name.try_reserve_exact(header.name.len())
            .map_err(|_| memory::EXHAUSTED)?;
        name.push_str(header.name);
        self.decoded.try_reserve(1).map_err(|_| memory::EXHAUSTED)?;
        self.decoded.push(Tensor {
            name,
            dtype: header.dtype,
            shape: header.shape,
            data,
        });
        Ok(())
    }

    fn read_header(&mut self, body: &mut Body<'a>) -> Result<TensorHeader<'a>> {
        let limits = &self.decoder.limits;
        let number = self.decoded.len() as u64;
        require(number < limits.max_tensors, Refusal::LimitTensors)?;
        require(body.varint()? == number, Refusal::TensorNumber)?;
        let name = self.read_name(body)?;
        let dtype = Dtype::from_id(body.u8()?)?;

        let rank = body.u8()?;
        require(u64::from(rank) <= limits.max_rank, Refusal::LimitRank)?;
        let shape = memory::generated(rank.into(), |_| body.varint())?;
        let elements = element_count(&shape, dtype).ok_or(Refusal::ShapeSize)?;
        let bytes = elements * dtype.size() as u64;
        self.bytes_left = self
            .bytes_left
            .checked_sub(bytes)
            .ok_or(Refusal::LimitBytes)?;
        let bytes = usize::try_from(bytes).map_err(|_| memory::EXHAUSTED)?;

        let flags = body.u8()?;
        require(flags & UNASSIGNED == 0, Refusal::TensorFlags)?;
        let layer_count = flags >> LAYERS_SHIFT;
        require(
            u64::from(layer_count) <= limits.max_layers,
            Refusal::LimitLayers,
        )?;
        let sparse = flags & SPARSE != 0;
        require(
            !sparse || flags & (BASED | TRANSFORMED) == 0,
            Refusal::SparseFlag,
        )?;

        let mut base = None;
        if flags & BASED != 0 {
            let held = self.base.as_ref().ok_or(Refusal::BaseRecord)?;
            let found = held.find(self.structure, name, self.decoded.len());
            // The caller may have built the base by hand, so its length is not taken on trust.
            let fits = |t: &&Tensor| t.dtype == dtype && t.shape == shape && t.data.len() == bytes;
            base = Some(&found.filter(fits).ok_or(Refusal::BaseTensor)?.data[..]);
        }

        let layers = layer::read_kinds(body, layer_count, dtype, base.is_some())?;
        let mut transform = None;
        if flags & TRANSFORMED != 0 {
            require(layers.contains(&LayerKind::Add), Refusal::LayerUse)?;
            transform = Some(Transform::read(body)?);
        }
        Ok(TensorHeader {
            number,
            name,
            dtype,
            shape,
            elements,
            sparse,
            base,
            layers,
            transform,
        })
    }

    fn read_name(&mut self, body: &mut Body<'a>) -> Result<&'a str> {
        let length = body.varint()?;
        if self.structure != Structure::Mapping {
            require(length == 0, Refusal::NameUnexpected)?;
            return Ok("");
        }
        require(
            length <= self.decoder.limits.max_name_bytes,
            Refusal::LimitName,
        )?;
        let name = std::str::from_utf8(body.bytes(length)?).map_err(|_| Refusal::NameUtf8)?;
        self.names.try_reserve(1).map_err(|_| memory::EXHAUSTED)?;
        require(self.names.insert(name), Refusal::NameRepeated)?;
        Ok(name)
    }
}
