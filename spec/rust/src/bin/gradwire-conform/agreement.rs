//! Holds the entries, changes and in-place paths to the result of the plain one.

use gradwire::{
    Class, CompactMessage, DecodeError, Decoder, Elements, Message, Reader, Refusal, Structure,
    Tensor, TensorMut,
};

/// Stands in an element that must be overwritten.
const FILLER: u8 = 0xA5;

#[derive(Clone, Copy)]
pub struct Settings<'a> {
    pub decoder: Decoder<'a>,
    pub state: Option<&'a [u8]>,
}

impl<'a> Settings<'a> {
    pub fn reader(&self) -> Reader<'a> {
        let reader = Reader::from(self.decoder);
        self.state.map_or(reader, |name| reader.with_state(name))
    }
}

/// Fails with the path that differs from `plain`.
pub fn check(
    settings: Settings,
    input: &[u8],
    plain: &Result<Message, DecodeError>,
) -> Result<(), String> {
    match plain {
        Ok(plain) => check_decoded(settings, input, plain),
        Err(error) => check_refused(settings, input, error),
    }
}

fn check_refused(settings: Settings, input: &[u8], error: &DecodeError) -> Result<(), String> {
    // The other paths count bytes in their own way.
    if error.class() == Class::Limit {
        return Ok(());
    }
    agree("entries", settings.reader().entries(input).is_err())?;
    let without_base = settings.decoder.base.is_none() && error.refusal == Refusal::BaseTensor;
    agree(
        "changes",
        without_base || settings.reader().changes(input).is_err(),
    )
}

fn check_decoded(mut settings: Settings, input: &[u8], plain: &Message) -> Result<(), String> {
    // Entries can count for more than the dense size, which has been admitted.
    settings.decoder.limits.max_bytes = u64::MAX;
    let (reader, base) = (settings.reader(), settings.decoder.base);
    let same = |path, found: Result<CompactMessage, DecodeError>| {
        let found = found.map_err(|error| format!("the {path} path: {error}"))?;
        agree(path, expand(found, plain, base).as_ref() == Some(plain))
    };
    same("entries", reader.entries(input))?;
    same("changes", reader.changes(input))?;
    if base.is_some() && settings.state.is_some() {
        settings.decoder.base = None;
        match settings.reader().changes(input) {
            Err(error) if error.class() == Class::Mismatch => {}
            found => same("baseless changes", found)?,
        }
    }
    check_in_place(reader, input, plain, base)
}

fn check_in_place(
    reader: Reader,
    input: &[u8],
    plain: &Message,
    base: Option<&Message>,
) -> Result<(), String> {
    let places: Option<Vec<usize>> = (0..plain.tensors.len())
        .map(|number| counterpart(plain, number, base?))
        .collect();
    let (mut held, expected, is_base) = match base.zip(places) {
        Some((base, places)) => {
            let mut expected = base.clone();
            for (tensor, place) in plain.tensors.iter().zip(places) {
                expected.tensors[place] = tensor.clone();
            }
            (base.clone(), expected, true)
        }
        // The base has no room for some tensor, so the message goes over tensors like its own.
        None => {
            let mut held = plain.clone();
            for (number, tensor) in held.tensors.iter_mut().enumerate() {
                match base_data(plain, number, base) {
                    Some(data) => tensor.data.copy_from_slice(data),
                    None => tensor.data.fill(FILLER),
                }
            }
            (held, plain.clone(), false)
        }
    };
    let mut targets: Vec<_> = held.tensors.iter_mut().map(TensorMut::from).collect();
    match reader.apply(input, held.structure, &mut targets) {
        Ok(_) => agree("in-place", held == expected),
        // A base record admits nothing but the base itself.
        Err(error) if error.refusal == Refusal::BaseDigest && !is_base => Ok(()),
        Err(error) => Err(format!("the in-place path: {error}")),
    }
}

fn agree(path: &str, holds: bool) -> Result<(), String> {
    holds
        .then_some(())
        .ok_or_else(|| format!("the {path} path differs from the plain one"))
}

/// The place in `base` of the tensor that matches tensor `number` of `message`.
fn counterpart(message: &Message, number: usize, base: &Message) -> Option<usize> {
    let tensor = message.tensors.get(number)?;
    let named = |message: &Message| message.structure == Structure::Mapping;
    let place = match (named(message), named(base)) {
        (true, true) => base.tensors.iter().position(|t| t.name == tensor.name)?,
        (false, false) => number,
        _ => return None,
    };
    let found = base.tensors.get(place)?;
    (found.dtype == tensor.dtype && found.shape == tensor.shape).then_some(place)
}

fn base_data<'a>(message: &Message, number: usize, base: Option<&'a Message>) -> Option<&'a [u8]> {
    Some(&base?.tensors[counterpart(message, number, base?)?].data)
}

/// `None` if any entries are malformed, or are changes to a tensor that the base lacks.
fn expand(found: CompactMessage, plain: &Message, base: Option<&Message>) -> Option<Message> {
    let mut tensors = Vec::new();
    for (number, tensor) in found.tensors.into_iter().enumerate() {
        let (mut data, entries) = match tensor.elements {
            Elements::Dense(data) => (data, Default::default()),
            Elements::Sparse(entries) => (vec![0; plain.tensors.get(number)?.data.len()], entries),
            Elements::Changes(entries) => (base_data(plain, number, base)?.to_vec(), entries),
        };
        let size = tensor.dtype.size();
        let ascending = entries.positions.is_sorted_by(|a, b| a < b);
        if !ascending || entries.data.len() != entries.positions.len() * size {
            return None;
        }
        for (&position, element) in entries.positions.iter().zip(entries.data.chunks(size)) {
            data.chunks_mut(size)
                .nth(position as usize)?
                .copy_from_slice(element);
        }
        tensors.push(Tensor {
            name: tensor.name,
            dtype: tensor.dtype,
            shape: tensor.shape,
            data,
        });
    }
    Some(Message {
        structure: found.structure,
        metadata: found.metadata,
        tensors,
    })
}
