//! Section 11: limits.

/// The most that a message may ask of the decoder. Every limit is inclusive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The dense size of all tensors together.
    pub max_bytes: u64,
    /// The length of a record's body.
    pub max_record_bytes: u64,
    /// The number of tensors.
    pub max_tensors: u64,
    /// The rank of a tensor.
    pub max_rank: u64,
    /// The layers of a tensor.
    pub max_layers: u64,
    /// The factor rank of a `lowrank` block.
    pub max_factor_rank: u64,
    /// The length of a name.
    pub max_name_bytes: u64,
    /// The length of the metadata.
    pub max_metadata_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Limits {
            max_bytes: 1 << 32,
            max_record_bytes: 1 << 24,
            max_tensors: 1 << 17,
            max_rank: 32,
            max_layers: 8,
            max_factor_rank: 256,
            max_name_bytes: 1024,
            max_metadata_bytes: 1 << 16,
        }
    }
}
