//! Section 3: the preamble.

use crate::refusal::{DecodeError, Refusal};

pub const LENGTH: usize = 6;
const MAGIC: [u8; 4] = [0x89, b'G', b'W', b'F'];
const VERSION: u8 = 1;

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

pub fn read(input: &[u8]) -> Result<Structure, DecodeError> {
    let refuse = |refusal, offset| Err(DecodeError { refusal, offset });
    // Short input is truncated only if the bytes present are right, so they are checked first.
    if input.iter().zip(MAGIC).any(|(&byte, magic)| byte != magic) {
        return refuse(Refusal::Magic, 0);
    }
    if input.get(4).is_some_and(|&version| version != VERSION) {
        return refuse(Refusal::Version, 4);
    }
    match input.get(5) {
        Some(0) => Ok(Structure::Single),
        Some(1) => Ok(Structure::List),
        Some(2) => Ok(Structure::Mapping),
        Some(_) => refuse(Refusal::Structure, 5),
        None => refuse(Refusal::Truncated, input.len()),
    }
}

pub fn write(structure: Structure) -> Vec<u8> {
    [&MAGIC[..], &[VERSION, structure as u8]].concat()
}
