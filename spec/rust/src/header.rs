//! Section 5: the fields of a tensor record between its flags and its first segment.

use crate::body::Body;
use crate::checks::Checks;
use crate::flags::{Flags, PATCH};
use crate::layer::{self, LayerKind};
use crate::refusal::{require, Refusal, Result};
use crate::transform::Transform;
use crate::Dtype;

/// All that the segments of a tensor are read against.
#[derive(Clone)]
pub struct TensorHeader<'a> {
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    /// The specification's `d`.
    pub elements: u64,
    pub sparse: bool,
    pub based: bool,
    /// The elements of the base tensor. A based tensor lacks them only if all its layers are
    /// `replace`, and it is read as changes.
    pub base: Option<&'a [u8]>,
    pub layers: Vec<LayerKind>,
    pub transform: Option<Transform>,
    pub checks: Option<Checks<'a>>,
}

impl<'a> TensorHeader<'a> {
    /// `shape` has passed the `shape-size` rule, and `held` is the counterpart in the base.
    pub fn read(
        body: &mut Body<'a>,
        dtype: Dtype,
        shape: Vec<u64>,
        flags: Flags,
        held: Option<&'a [u8]>,
    ) -> Result<Self> {
        let elements = shape.iter().product();
        let layers = layer::read_kinds(body, flags.layers, dtype, flags.based)?;
        let adds = layers.contains(&LayerKind::Add);
        require(!(adds && flags.checks == PATCH), Refusal::LayerUse)?;
        require(adds || !flags.transformed, Refusal::LayerUse)?;
        let only_replace = layers.iter().all(|&kind| kind == LayerKind::Replace);
        require(
            !flags.based || held.is_some() || only_replace,
            Refusal::BaseTensor,
        )?;
        let transform = flags
            .transformed
            .then(|| Transform::read(body))
            .transpose()?;
        let checks = Checks::read(body, flags, elements, dtype)?;
        Ok(TensorHeader {
            dtype,
            shape,
            elements,
            sparse: flags.sparse,
            based: flags.based,
            base: held.filter(|_| flags.based),
            layers,
            transform,
            checks,
        })
    }

    /// The dense size.
    pub fn bytes(&self) -> u64 {
        self.elements * self.dtype.size() as u64
    }

    /// The checks, if the tensor is a patch.
    pub fn patch(&self) -> Option<Checks<'a>> {
        self.checks.filter(Checks::has_results)
    }
}
