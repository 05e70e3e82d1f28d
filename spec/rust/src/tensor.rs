//! Section 5: tensors and their records.

use crate::base::Base;
use crate::body::Body;
use crate::flags::Flags;
use crate::header::TensorHeader;
use crate::layer::{self, LayerKind};
use crate::limits::Budget;
use crate::record::RecordReader;
use crate::refusal::{require, Refusal, Result};
use crate::segment_reader::SegmentReader;
use crate::{entries, memory, CompactTensor, Decoder, Dtype, Elements, Structure};
use std::collections::{HashMap, HashSet};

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

/// What the caller asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Output {
    Dense,
    /// Sparse tensors as entries.
    Entries,
    /// Also based tensors as changes, where no `add` layer touches every element.
    Changes,
    /// Changes that will be written over the base.
    InPlace,
}

impl Output {
    /// Whether this tensor is returned as positions with their elements.
    fn lists(self, tensor: &TensorHeader) -> bool {
        match self {
            Output::Dense => false,
            Output::Entries => tensor.sparse,
            Output::Changes | Output::InPlace => {
                tensor.sparse || tensor.based && !tensor.layers.contains(&LayerKind::Add)
            }
        }
    }
}

/// What a later tie needs of a shared tensor.
struct Shared<'a> {
    header: TensorHeader<'a>,
    segments: Vec<Body<'a>>,
    /// What it counted against `max_bytes`.
    counted: u64,
}

/// The tensors of a message so far, with what the next one is checked against.
pub struct Tensors<'a> {
    pub decoded: Vec<CompactTensor>,
    pub has_base_record: bool,
    pub has_state_record: bool,
    structure: Structure,
    output: Output,
    base: Option<&'a Base<'a>>,
    names: HashSet<&'a str>,
    shared: HashMap<u64, Shared<'a>>,
    budget: Budget,
    decoder: &'a Decoder<'a>,
}

impl<'a> Tensors<'a> {
    pub fn new(
        structure: Structure,
        output: Output,
        base: Option<&'a Base<'a>>,
        decoder: &'a Decoder<'a>,
    ) -> Self {
        Tensors {
            decoded: Vec::new(),
            has_base_record: false,
            has_state_record: false,
            structure,
            output,
            base,
            names: HashSet::new(),
            shared: HashMap::new(),
            budget: Budget::new(&decoder.limits),
            decoder,
        }
    }

    /// Reads the current tensor record and the segment records that complete it.
    pub fn read(&mut self, records: &mut RecordReader<'a>) -> Result<()> {
        let limits = &self.decoder.limits;
        let body = &mut records.body;
        let record_length = body.remaining();
        let number = self.decoded.len() as u64;
        require(number < limits.max_tensors, Refusal::LimitTensors)?;
        require(body.varint()? == number, Refusal::TensorNumber)?;
        let name = self.read_name(body)?;
        let dtype = Dtype::from_id(body.u8()?, body.version)?;

        let rank = body.u8()?;
        require(u64::from(rank) <= limits.max_rank, Refusal::LimitRank)?;
        let shape = memory::generated(rank.into(), |_| body.varint())?;
        let count = element_count(&shape, dtype).ok_or(Refusal::ShapeSize)?;
        let bytes = count * dtype.size() as u64;
        self.budget.tensor = 0;
        // For any other output, what the tensor counts depends on the fields that follow.
        if self.output == Output::Dense {
            self.budget.count(bytes)?;
        }

        let held = self
            .base
            .and_then(|base| base.find(self.structure, name, self.decoded.len()))
            // The caller may have built the base by hand, so its length is not taken on trust.
            .filter(|t| t.dtype == dtype && t.shape == shape && t.data.len() as u64 == bytes)
            .map(|tensor| tensor.data);
        require(
            held.is_some() || self.output != Output::InPlace,
            Refusal::BaseTensor,
        )?;

        let flags = Flags::read(body, limits)?;
        let elements = if flags.tied {
            self.read_tie(body, dtype, &shape, held)?
        } else {
            if flags.based {
                let named = self.has_base_record || self.has_state_record || flags.checks != 0;
                require(named, Refusal::BaseRecord)?;
                require(held.is_some() || self.needs_no_base(), Refusal::BaseTensor)?;
            }
            let header = TensorHeader::read(body, dtype, memory::copied(&shape)?, flags, held)?;
            if flags.shared {
                self.budget.count(record_length)?;
            }
            self.read_segments(records, header, flags.shared)?
        };
        let tensor = CompactTensor {
            name: memory::string(name)?,
            dtype,
            shape,
            elements,
        };
        memory::push(&mut self.decoded, tensor)
    }

    /// Whether this is the reader of section 5.3, which gives changes and holds no base.
    fn needs_no_base(&self) -> bool {
        self.output == Output::Changes && self.base.is_none() && self.has_state_record
    }

    fn read_segments(
        &mut self,
        records: &mut RecordReader<'a>,
        header: TensorHeader<'a>,
        shared: bool,
    ) -> Result<Elements> {
        let listed = self.output.lists(&header);
        if !listed && self.output != Output::Dense {
            self.budget.count(header.bytes())?;
        }
        let number = self.decoded.len() as u64;
        let mut kept = Vec::new();
        let mut segments = SegmentReader::from_message(
            records,
            number,
            &mut self.budget,
            listed,
            shared.then_some(&mut kept),
        );
        let elements = build(&mut segments, &header, self.output, self.decoder)?;
        if shared {
            let shared = Shared {
                header,
                segments: kept,
                counted: self.budget.tensor,
            };
            self.shared.try_reserve(1).map_err(|_| memory::EXHAUSTED)?;
            self.shared.insert(number, shared);
        }
        Ok(elements)
    }

    /// Section 5.5. `held` is the base tensor of the tied one's own name or number.
    fn read_tie(
        &mut self,
        body: &mut Body,
        dtype: Dtype,
        shape: &[u64],
        held: Option<&'a [u8]>,
    ) -> Result<Elements> {
        let number = body.varint()?;
        let alike = |s: &&Shared| s.header.dtype == dtype && s.header.shape == shape;
        let earlier = self.shared.get(&number).filter(alike).ok_or(Refusal::Tie)?;
        body.finish()?;
        // The two have one dense size, so the earlier tensor counted whatever this one has.
        self.budget.count(earlier.counted - self.budget.tensor)?;
        if !earlier.header.based {
            return self.decoded[number as usize].elements.copied();
        }
        require(held.is_some() || self.needs_no_base(), Refusal::BaseTensor)?;
        let header = TensorHeader {
            base: held,
            ..earlier.header.clone()
        };
        let mut segments = SegmentReader::from_kept(&earlier.segments, body.version);
        build(&mut segments, &header, self.output, self.decoder)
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

fn build(
    segments: &mut SegmentReader,
    tensor: &TensorHeader,
    output: Output,
    decoder: &Decoder,
) -> Result<Elements> {
    let wide = tensor.dtype == Dtype::Float64;
    if !output.lists(tensor) {
        let build = if wide {
            layer::build::<f64>
        } else {
            layer::build::<f32>
        };
        return build(segments, tensor, decoder).map(Elements::Dense);
    }
    if tensor.based {
        let in_place = output == Output::InPlace;
        return entries::changes(segments, tensor, in_place, decoder).map(Elements::Changes);
    }
    let build = if wide {
        entries::sparse::<f64>
    } else {
        entries::sparse::<f32>
    };
    build(segments, tensor, decoder).map(Elements::Sparse)
}
