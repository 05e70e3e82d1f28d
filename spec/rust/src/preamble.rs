//! Section 3: the preamble.

use crate::refusal::{DecodeError, Refusal};

pub const LENGTH: usize = 6;
const MAGIC: [u8; 4] = [0x89, b'G', b'W', b'F'];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    One = 1,
    Two = 2,
}

/// How the tensors of a message are arranged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Structure {
    /// Exactly one tensor, with no name.
    Single = 0,
    /// Tensors in order, with no names.
    List = 1,
    /// Tensors with unique names.
    Mapping = 2,
}

pub fn read(input: &[u8]) -> Result<(Version, Structure), DecodeError> {
    let refuse = |refusal, offset| Err(DecodeError { refusal, offset });
    // Short input is truncated only if the bytes present are right, so they are checked first.
    if input.iter().zip(MAGIC).any(|(&byte, magic)| byte != magic) {
        return refuse(Refusal::Magic, 0);
    }
    let version = match input.get(4) {
        Some(1) => Version::One,
        Some(2) => Version::Two,
        Some(_) => return refuse(Refusal::Version, 4),
        None => return refuse(Refusal::Truncated, input.len()),
    };
    match input.get(5) {
        Some(0) => Ok((version, Structure::Single)),
        Some(1) => Ok((version, Structure::List)),
        Some(2) => Ok((version, Structure::Mapping)),
        Some(_) => refuse(Refusal::Structure, 5),
        None => refuse(Refusal::Truncated, input.len()),
    }
}

pub fn write(version: Version, structure: Structure) -> Vec<u8> {
    [&MAGIC[..], &[version as u8, structure as u8]].concat()
}
