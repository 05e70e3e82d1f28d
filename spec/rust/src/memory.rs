//! Allocation that refuses the message where `Vec` would abort the process.

use crate::refusal::{Refusal, Result};

pub const EXHAUSTED: Refusal = Refusal::LimitMemory;

pub fn reserved<T>(capacity: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(capacity).map_err(|_| EXHAUSTED)?;
    Ok(items)
}

pub fn filled<T: Clone>(value: T, length: usize) -> Result<Vec<T>> {
    let mut items = reserved(length)?;
    items.resize(length, value);
    Ok(items)
}

pub fn copied<T: Clone>(source: &[T]) -> Result<Vec<T>> {
    let mut items = reserved(source.len())?;
    items.extend_from_slice(source);
    Ok(items)
}

pub fn generated<T>(length: usize, mut item: impl FnMut(usize) -> Result<T>) -> Result<Vec<T>> {
    let mut items = reserved(length)?;
    for i in 0..length {
        items.push(item(i)?);
    }
    Ok(items)
}

/// Makes room for `more` items.
pub fn reserve<T>(items: &mut Vec<T>, more: usize) -> Result<()> {
    items.try_reserve(more).map_err(|_| EXHAUSTED)
}

pub fn push<T>(items: &mut Vec<T>, item: T) -> Result<()> {
    reserve(items, 1)?;
    items.push(item);
    Ok(())
}

pub fn string(source: &str) -> Result<String> {
    let mut text = String::new();
    text.try_reserve_exact(source.len())
        .map_err(|_| EXHAUSTED)?;
    text.push_str(source);
    Ok(text)
}
