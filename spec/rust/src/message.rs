//! Sections 2 to 4: decoding a whole message.

use crate::base::Base;
use crate::record::{Kind, RecordReader};
use crate::refusal::{require, DecodeError, Refusal};
use crate::tensor::Tensors;
use crate::{memory, preamble, ByteCoders, Limits, Structure, Tensor};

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
    /// The tensors that a message with a base record differs from.
    pub base: Option<&'a Message>,
    /// The source of `zstd`, `deflate` and plug-ins.
    pub coders: Option<&'a dyn ByteCoders>,
}

impl Decoder<'_> {
    /// Decodes input that is exactly one message.
    pub fn decode(&self, input: &[u8]) -> Result<Message, DecodeError> {
        let (message, length) = self.decode_first(input)?;
        if length < input.len() {
            return Err(DecodeError {
                refusal: Refusal::Trailing,
                offset: length,
            });
        }
        Ok(message)
    }

    /// Decodes the first of several messages laid end to end, and returns its length too.
    pub fn decode_first(&self, input: &[u8]) -> Result<(Message, usize), DecodeError> {
        let structure = preamble::read(input)?;
        let mut records = RecordReader::new(input, self.limits.max_record_bytes);
        match self.read_records(&mut records, structure) {
            Ok(message) => Ok((message, records.end)),
            Err(refusal) => Err(DecodeError {
                refusal,
                offset: records.body.field_offset(),
            }),
        }
    }

    fn read_records<'a>(
        &'a self,
        records: &mut RecordReader<'a>,
        structure: Structure,
    ) -> Result<Message, Refusal> {
        let mut tensors = Tensors::new(structure, self);
        let mut metadata = None;
        loop {
            let before_tensors = tensors.decoded.is_empty();
            match records.advance()? {
                Kind::Tensor => tensors.read(records)?,
                Kind::Metadata if before_tensors && metadata.is_none() => {
                    let length = records.body.remaining();
                    require(
                        length <= self.limits.max_metadata_bytes,
                        Refusal::LimitMetadata,
                    )?;
                    metadata = Some(memory::copied(records.body.bytes(length)?)?);
                }
                Kind::Base if before_tensors && tensors.base.is_none() => {
                    let digest = records.body.bytes(32)?;
                    records.body.finish()?;
                    let base = Base::new(self.base.ok_or(Refusal::BaseDigest)?)?;
                    require(base.digest() == digest, Refusal::BaseDigest)?;
                    tensors.base = Some(base);
                }
                Kind::End => break,
                Kind::Segment | Kind::Metadata | Kind::Base => return Err(Refusal::RecordOrder),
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
        Ok(Message {
            structure,
            metadata,
            tensors: tensors.decoded,
        })
    }
}
