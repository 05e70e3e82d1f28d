//! Results that list only the positions that a message gives.

use crate::refusal::Result;
use crate::{memory, Dtype, Structure};

/// A decoded message whose tensors need not be dense.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CompactMessage {
    /// How the tensors are arranged.
    pub structure: Structure,
    /// The body of the metadata record, unparsed. It should be one MessagePack map.
    pub metadata: Option<Vec<u8>>,
    /// The tensors, in the order of their records.
    pub tensors: Vec<CompactTensor>,
}

/// A tensor that need not be dense.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CompactTensor {
    /// Empty unless the message is a mapping.
    pub name: String,
    /// The type of the elements.
    pub dtype: Dtype,
    /// The dimensions.
    pub shape: Vec<u64>,
    /// What the message gives of the elements.
    pub elements: Elements,
}

/// The elements of a [`CompactTensor`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Elements {
    /// All of them, little-endian and in C order.
    Dense(Vec<u8>),
    /// These entries, and zero bits elsewhere.
    Sparse(Entries),
    /// These entries, and the elements of the base elsewhere.
    Changes(Entries),
}

/// Positions with their elements.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entries {
    /// Flat positions in C order, strictly ascending.
    pub positions: Vec<u64>,
    /// One little-endian element for each position.
    pub data: Vec<u8>,
}

impl Elements {
    pub(crate) fn copied(&self) -> Result<Self> {
        Ok(match self {
            Elements::Dense(data) => Elements::Dense(memory::copied(data)?),
            Elements::Sparse(entries) => Elements::Sparse(entries.copied()?),
            Elements::Changes(entries) => Elements::Changes(entries.copied()?),
        })
    }
}

impl Entries {
    fn copied(&self) -> Result<Self> {
        Ok(Entries {
            positions: memory::copied(&self.positions)?,
            data: memory::copied(&self.data)?,
        })
    }

    /// Each position with its element of `size` bytes.
    pub(crate) fn iter(&self, size: usize) -> impl Iterator<Item = (u64, &[u8])> {
        self.positions
            .iter()
            .copied()
            .zip(self.data.chunks_exact(size))
    }
}
