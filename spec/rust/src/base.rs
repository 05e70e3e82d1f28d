//! Section 4.3: the base and its digest.

use crate::memory;
use crate::refusal::Result;
use crate::sha256::Sha256;
use crate::{Message, Structure, Tensor};

pub struct Base<'a> {
    named: bool,
    /// In the order of the digest, which also lets a name be found by bisection.
    tensors: Vec<&'a Tensor>,
}

impl<'a> Base<'a> {
    pub fn new(message: &'a Message) -> Result<Self> {
        let named = message.structure == Structure::Mapping;
        let mut tensors = memory::reserved(message.tensors.len())?;
        tensors.extend(&message.tensors);
        if named {
            tensors.sort_unstable_by_key(|tensor| tensor.name.as_bytes());
        }
        Ok(Base { named, tensors })
    }

    pub fn digest(&self) -> [u8; 32] {
        let mut hash = Sha256::new();
        for tensor in &self.tensors {
            let name = if self.named { tensor.name.as_str() } else { "" };
            hash.update(&(name.len() as u64).to_le_bytes());
            hash.update(name.as_bytes());
            hash.update(&[tensor.dtype as u8, tensor.shape.len() as u8]);
            for dimension in &tensor.shape {
                hash.update(&dimension.to_le_bytes());
            }
            hash.update(&tensor.data);
        }
        hash.finish()
    }

    /// The counterpart of a tensor in a message of the given structure.
    pub fn find(&self, structure: Structure, name: &str, number: usize) -> Option<&'a Tensor> {
        let index = match (structure == Structure::Mapping, self.named) {
            (true, true) => self.tensors.binary_search_by_key(&name, |t| &t.name).ok()?,
            (false, false) => number,
            _ => return None,
        };
        self.tensors.get(index).copied()
    }
}
