//! Section 4.3: the base and its digest.

use crate::memory;
use crate::refusal::Result;
use crate::sha256::Sha256;
use crate::{Dtype, Message, Structure};

/// A tensor of the base, wherever the caller keeps it.
pub struct Held<'a> {
    /// Its place among the tensors as the caller gave them.
    pub index: usize,
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: &'a [u64],
    pub data: &'a [u8],
}

pub struct Base<'a> {
    named: bool,
    /// In the order of the digest, which also lets a name be found by bisection.
    tensors: Vec<Held<'a>>,
}

impl<'a> Base<'a> {
    pub fn new(message: &'a Message) -> Result<Self> {
        let tensors = memory::generated(message.tensors.len(), |index| {
            let tensor = &message.tensors[index];
            Ok(Held {
                index,
                name: &tensor.name,
                dtype: tensor.dtype,
                shape: &tensor.shape,
                data: &tensor.data,
            })
        })?;
        Ok(Base::from_held(message.structure, tensors))
    }

    pub fn from_held(structure: Structure, mut tensors: Vec<Held<'a>>) -> Self {
        let named = structure == Structure::Mapping;
        if named {
            tensors.sort_unstable_by_key(|tensor| tensor.name.as_bytes());
        }
        Base { named, tensors }
    }

    pub fn repeats_a_name(&self) -> bool {
        self.named && self.tensors.windows(2).any(|t| t[0].name == t[1].name)
    }

    pub fn digest(&self) -> [u8; 32] {
        let mut hash = Sha256::new();
        for tensor in &self.tensors {
            let name = if self.named { tensor.name } else { "" };
            hash.update(&(name.len() as u64).to_le_bytes());
            hash.update(name.as_bytes());
            hash.update(&[tensor.dtype as u8, tensor.shape.len() as u8]);
            for dimension in tensor.shape {
                hash.update(&dimension.to_le_bytes());
            }
            hash.update(tensor.data);
        }
        hash.finish()
    }

    /// The counterpart of a tensor in a message of the given structure.
    pub fn find(&self, structure: Structure, name: &str, number: usize) -> Option<&Held<'a>> {
        let index = match (structure == Structure::Mapping, self.named) {
            (true, true) => self.tensors.binary_search_by_key(&name, |t| t.name).ok()?,
            (false, false) => number,
            _ => return None,
        };
        self.tensors.get(index)
    }
}
