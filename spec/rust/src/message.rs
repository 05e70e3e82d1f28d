//! Sections 2 to 4: decoding a whole message.

use crate::base::Base;
use crate::record::{Kind, RecordReader};
use crate::refusal::{require, DecodeError, Refusal};
use crate::tensor::{Output, Tensors};
use crate::{memory, preamble, ByteCoders, CompactMessage, Elements, Limits, Structure, Tensor};

const MAX_STATE_BYTES: u64 = 255;

/// A decoded message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// How the tensors are arranged.
    pub structure: Structure,
    /// The body of the metadata record, unparsed. It should be one MessagePack map.
    pub metadata: Option<Vec<u8>>,
    /// The tensors, in the order of their records.
    pub tensors: Vec<Tensor>,
}

/// Decodes exactly one message, with the default limits, no base and no byte coders.
pub fn decode(input: &[u8]) -> Result<Message, DecodeError> {
    Decoder::default().decode(input)
}

/// The settings for decoding.
#[derive(Clone, Copy, Default)]
pub struct Decoder<'a> {
    /// The most that a message may ask for.
    pub limits: Limits,
    /// The tensors that the based tensors of a message differ from.
    pub base: Option<&'a Message>,
    /// The source of `zstd`, `deflate` and plug-ins.
    pub coders: Option<&'a dyn ByteCoders>,
}

impl Decoder<'_> {
    /// Decodes input that is exactly one message.
    pub fn decode(&self, input: &[u8]) -> Result<Message, DecodeError> {
        Reader::from(*self).decode(input)
    }

    /// Decodes the first of several messages laid end to end, and returns its length too.
    pub fn decode_first(&self, input: &[u8]) -> Result<(Message, usize), DecodeError> {
        Reader::from(*self).decode_first(input)
    }
}

/// A [`Decoder`] that can be told the state that its caller holds, and can return entries and
/// changes or write in place.
#[derive(Clone, Copy, Default)]
pub struct Reader<'a> {
    decoder: Decoder<'a>,
    state: Option<&'a [u8]>,
}

impl<'a> From<Decoder<'a>> for Reader<'a> {
    fn from(decoder: Decoder<'a>) -> Self {
        Reader {
            decoder,
            state: None,
        }
    }
}

impl<'a> Reader<'a> {
    /// Sets the name of the state that the caller holds, which a state record must match.
    pub fn with_state(self, name: &'a [u8]) -> Self {
        Reader {
            state: Some(name),
            ..self
        }
    }

    /// Decodes input that is exactly one message, with every tensor dense.
    pub fn decode(&self, input: &[u8]) -> Result<Message, DecodeError> {
        exactly(input, self.decode_first(input)?)
    }

    /// Decodes the first of several messages laid end to end, and returns its length too.
    pub fn decode_first(&self, input: &[u8]) -> Result<(Message, usize), DecodeError> {
        let (compact, length) = self.read(input, Output::Dense)?;
        let mut tensors = memory::reserved(compact.tensors.len()).map_err(DecodeError::at(0))?;
        for tensor in compact.tensors {
            let Elements::Dense(data) = tensor.elements else {
                unreachable!("dense output lists no tensor");
            };
            tensors.push(Tensor {
                name: tensor.name,
                dtype: tensor.dtype,
                shape: tensor.shape,
                data,
            });
        }
        let message = Message {
            structure: compact.structure,
            metadata: compact.metadata,
            tensors,
        };
        Ok((message, length))
    }

    /// Decodes exactly one message, with each sparse tensor as [`Elements::Sparse`] and the
    /// others dense.
    pub fn entries(&self, input: &[u8]) -> Result<CompactMessage, DecodeError> {
        exactly(input, self.read(input, Output::Entries)?)
    }

    /// As [`entries`](Self::entries), but a based tensor is [`Elements::Changes`] unless it has
    /// an `add` layer.
    ///
    /// No base is needed if the message has a state record and no base record, and its based
    /// tensors have only `replace` layers. Their checks are then not compared.
    pub fn changes(&self, input: &[u8]) -> Result<CompactMessage, DecodeError> {
        exactly(input, self.read(input, Output::Changes)?)
    }

    fn read(&self, input: &[u8], output: Output) -> Result<(CompactMessage, usize), DecodeError> {
        let base = self.decoder.base.map(Base::new).transpose();
        self.read_against(input, output, base.map_err(DecodeError::at(0))?.as_ref())
    }

    pub(crate) fn read_against(
        &self,
        input: &[u8],
        output: Output,
        base: Option<&Base>,
    ) -> Result<(CompactMessage, usize), DecodeError> {
        let (version, structure) = preamble::read(input)?;
        let mut records = RecordReader::new(input, version, self.decoder.limits.max_record_bytes);
        let message = self
            .read_records(&mut records, structure, output, base)
            .map_err(DecodeError::at(records.body.field_offset()))?;
        Ok((message, records.end))
    }

    fn read_records<'m>(
        &'m self,
        records: &mut RecordReader<'m>,
        structure: Structure,
        output: Output,
        base: Option<&'m Base>,
    ) -> Result<CompactMessage, Refusal> {
        let mut tensors = Tensors::new(structure, output, base, &self.decoder);
        let mut metadata = None;
        loop {
            let before_tensors = tensors.decoded.is_empty();
            match records.advance()? {
                Kind::Tensor => tensors.read(records)?,
                Kind::Metadata if before_tensors && metadata.is_none() => {
                    let length = records.body.remaining();
                    require(
                        length <= self.decoder.limits.max_metadata_bytes,
                        Refusal::LimitMetadata,
                    )?;
                    metadata = Some(memory::copied(records.body.bytes(length)?)?);
                }
                Kind::Base if before_tensors && !tensors.has_base_record => {
                    let digest = records.body.bytes(32)?;
                    records.body.finish()?;
                    let base = base.ok_or(Refusal::BaseDigest)?;
                    require(base.digest() == digest, Refusal::BaseDigest)?;
                    tensors.has_base_record = true;
                }
                Kind::State if before_tensors && !tensors.has_state_record => {
                    let length = records.body.remaining();
                    require((1..=MAX_STATE_BYTES).contains(&length), Refusal::StateName)?;
                    require(
                        self.state == Some(records.body.bytes(length)?),
                        Refusal::State,
                    )?;
                    tensors.has_state_record = true;
                }
                Kind::End => break,
                Kind::Segment | Kind::Metadata | Kind::Base | Kind::State => {
                    return Err(Refusal::RecordOrder)
                }
            }
        }
        let count = tensors.decoded.len() as u64;
        require(records.body.varint()? == count, Refusal::EndCount)?;
        require(
            structure != Structure::Single || count == 1,
            Refusal::Single,
        )?;
        require(
            records.body.varint()? == records.start as u64,
            Refusal::EndOffset,
        )?;
        records.body.finish()?;
        Ok(CompactMessage {
            structure,
            metadata,
            tensors: tensors.decoded,
        })
    }
}

/// Refuses input that goes on after its first message, which has this length.
pub fn exactly<T>(input: &[u8], (message, length): (T, usize)) -> Result<T, DecodeError> {
    require(length == input.len(), Refusal::Trailing).map_err(DecodeError::at(length))?;
    Ok(message)
}
