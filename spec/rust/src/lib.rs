#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod base;
mod bit_segment;
mod bit_string;
mod block;
mod body;
mod checks;
mod compact;
mod crc32c;
#[cfg(test)]
mod decoding_tests;
mod dtype;
mod encoder;
mod entries;
mod exponent;
mod flags;
mod generator;
mod header;
mod in_place;
mod layer;
mod limits;
mod memory;
mod message;
mod positions;
mod preamble;
mod real;
mod record;
mod refusal;
mod segment;
mod segment_reader;
mod sha256;
mod stream;
mod tensor;
mod top_k;
mod transform;
mod varint;
#[cfg(test)]
mod version_2_tests;

pub use block::affine::Affine;
pub use compact::{CompactMessage, CompactTensor, Elements, Entries};
pub use dtype::Dtype;
pub use encoder::{EncodeError, Encoder};
pub use in_place::TensorMut;
pub use limits::Limits;
pub use message::{decode, Decoder, Message, Reader};
pub use preamble::Structure;
pub use refusal::{Class, DecodeError, Refusal};
pub use stream::byte_coder::{ByteCoder, ByteCoders, ExpandError};
pub use tensor::Tensor;
pub use top_k::top_k;

const MAX_ENTRIES: u64 = 1 << 22;
const MAX_SPAN: u64 = 1 << 24;
