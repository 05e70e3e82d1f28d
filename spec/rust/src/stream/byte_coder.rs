//! Section 9.5: byte coders, which the caller supplies.

use super::none;
use crate::body::Body;
use crate::refusal::{require, Refusal};
use crate::{memory, Decoder};

/// The coder that a stream asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteCoder<'a> {
    /// One Zstandard frame that declares its content size and needs no dictionary.
    Zstd,
    /// One raw DEFLATE stream.
    Deflate,
    /// A plug-in. One named `zstd` or `deflate` must not be taken for those coders.
    Plugin(&'a str),
}

/// Why a payload was not expanded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpandError {
    /// The coder is not available. The message is refused as `coder-missing`.
    Missing,
    /// The payload is bad. The message is refused as `payload`.
    Payload,
}

/// The byte coders that a decoder may use.
pub trait ByteCoders {
    /// Expands the untrusted `payload` into `output`.
    ///
    /// Fails with [`ExpandError::Payload`] unless the payload is well formed, fills `output`
    /// exactly and has nothing after its end.
    fn expand(
        &self,
        coder: ByteCoder,
        payload: &[u8],
        output: &mut [u8],
    ) -> Result<(), ExpandError>;
}

pub fn read_name<'a>(body: &mut Body<'a>) -> Result<&'a str, Refusal> {
    let length = body.u8()?;
    require((1..=64).contains(&length), Refusal::CoderName)?;
    let name = body.bytes(length.into())?;
    let allowed = |byte: &u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'.' | b'-');
    require(name.iter().all(allowed), Refusal::CoderName)?;
    std::str::from_utf8(name).map_err(|_| Refusal::CoderName)
}

pub fn read(
    body: &mut Body,
    coder: ByteCoder,
    n: usize,
    width: u32,
    decoder: &Decoder,
) -> Result<Vec<u64>, Refusal> {
    let length = body.varint()?;
    let payload = body.bytes(length)?;
    let coders = decoder.coders.ok_or(Refusal::CoderMissing)?;
    let mut expanded = memory::filled(0, none::length(n, width))?;
    coders
        .expand(coder, payload, &mut expanded)
        .map_err(|error| match error {
            ExpandError::Missing => Refusal::CoderMissing,
            ExpandError::Payload => Refusal::Payload,
        })?;
    none::unpack(&expanded, n, width)
}
