//! Section 5.4: writing a message over its base.

use crate::base::{Base, Held};
use crate::message::exactly;
use crate::refusal::{require, DecodeError, Refusal};
use crate::tensor::Output;
use crate::{memory, CompactMessage, Dtype, Elements, Reader, Structure, Tensor};

/// A dense tensor in the caller's memory, which a message may be written over.
#[derive(Debug)]
pub struct TensorMut<'a> {
    /// Used only if the tensors are a mapping.
    pub name: &'a str,
    /// The type of the elements.
    pub dtype: Dtype,
    /// The dimensions.
    pub shape: &'a [u64],
    /// The elements, little-endian and in C order.
    pub data: &'a mut [u8],
}

impl<'a> From<&'a mut Tensor> for TensorMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        TensorMut {
            name: &tensor.name,
            dtype: tensor.dtype,
            shape: &tensor.shape,
            data: &mut tensor.data,
        }
    }
}

impl Reader<'_> {
    /// Writes exactly one message over `tensors`, and returns what it wrote. Nothing is written
    /// unless the whole message is accepted.
    ///
    /// `tensors`, arranged as `structure` says, are the base, in place of the decoder's. Every
    /// tensor of the message, based or not, needs one counterpart there with its dtype and shape,
    /// or the refusal is `base-tensor`. A part of a patch that has its result check and not its
    /// base check is taken as applied already, and gives no changes.
    pub fn apply(
        &self,
        input: &[u8],
        structure: Structure,
        tensors: &mut [TensorMut],
    ) -> Result<CompactMessage, DecodeError> {
        let base = as_base(structure, tensors).map_err(DecodeError::at(0))?;
        let message = exactly(
            input,
            self.read_against(input, Output::InPlace, Some(&base))?,
        )?;
        let targets = memory::generated(message.tensors.len(), |number| {
            let held = base.find(message.structure, &message.tensors[number].name, number);
            Ok(held.ok_or(Refusal::BaseTensor)?.index)
        })
        .map_err(DecodeError::at(0))?;
        for (tensor, target) in message.tensors.iter().zip(targets) {
            write(&tensor.elements, &mut tensors[target]);
        }
        Ok(message)
    }
}

fn as_base<'a>(structure: Structure, tensors: &'a [TensorMut]) -> Result<Base<'a>, Refusal> {
    let held = memory::generated(tensors.len(), |index| {
        let tensor = &tensors[index];
        Ok(Held {
            index,
            name: tensor.name,
            dtype: tensor.dtype,
            shape: tensor.shape,
            data: tensor.data,
        })
    })?;
    let base = Base::from_held(structure, held);
    // Only one of the two would be written.
    require(!base.repeats_a_name(), Refusal::BaseTensor)?;
    Ok(base)
}

fn write(elements: &Elements, target: &mut TensorMut) {
    let entries = match elements {
        Elements::Dense(data) => return target.data.copy_from_slice(data),
        Elements::Sparse(entries) => {
            target.data.fill(0);
            entries
        }
        Elements::Changes(entries) => entries,
    };
    let size = target.dtype.size();
    for (position, element) in entries.iter(size) {
        target.data[position as usize * size..][..size].copy_from_slice(element);
    }
}
