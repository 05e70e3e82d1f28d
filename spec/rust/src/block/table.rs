//! Section 8.3: `table`.

use crate::body::Body;
use crate::real::Real;
use crate::refusal::{require, Refusal, Result};
use crate::{stream, Decoder};

pub fn read<W: Real>(
    body: &mut Body,
    count: u64,
    decoder: &Decoder,
    mut emit: impl FnMut(usize, W),
) -> Result<()> {
    let (group, groups) = super::read_group(body, count)?;
    let size = body.varint()?;
    require((1..=65536).contains(&size), Refusal::TableSize)?;
    let tables = body.reals::<W>(groups * size)?;
    for (i, code) in stream::read(body, count, 16, decoder)?
        .into_iter()
        .enumerate()
    {
        require(code < size, Refusal::TableCode)?;
        emit(i, tables[i / group * size as usize + code as usize]);
    }
    Ok(())
}
