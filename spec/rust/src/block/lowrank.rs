//! Section 8.5: `lowrank`.

use crate::body::Body;
use crate::real::Real;
use crate::refusal::{require, Refusal, Result};
use crate::varint::unzigzag;
use crate::{memory, stream, Decoder, MAX_ENTRIES};

pub fn read<W: Real>(
    body: &mut Body,
    span: u64,
    decoder: &Decoder,
    mut emit: impl FnMut(usize, W),
) -> Result<()> {
    let columns = body.varint()?;
    require(span.checked_rem(columns) == Some(0), Refusal::LowrankShape)?;
    let rows = span / columns;
    let rank = body.varint()?;
    // The first test bounds the product in the second by `span`.
    require(
        (1..=rows.min(columns)).contains(&rank),
        Refusal::LowrankShape,
    )?;
    require(
        rank * rows.max(columns) <= MAX_ENTRIES,
        Refusal::LowrankShape,
    )?;
    require(
        rank <= decoder.limits.max_factor_rank,
        Refusal::LimitFactorRank,
    )?;

    let scale = body.real::<W>()?;
    let weights = stream::read(body, rank, 15, decoder)?;
    let left = stream::read(body, rank * rows, 16, decoder)?;
    let right = stream::read(body, rank * columns, 16, decoder)?;
    let right = memory::generated(right.len(), |i| Ok(unzigzag(right[i]) as i16))?;

    let (rows, columns) = (rows as usize, columns as usize);
    let mut sums = memory::filled(0i32, columns)?;
    for y in 0..rows {
        sums.fill(0);
        for (k, factor) in right.chunks_exact(columns).enumerate() {
            let a = (weights[k] as i64 * unzigzag(left[k * rows + y])) as i16;
            for (sum, &b) in sums.iter_mut().zip(factor) {
                *sum = sum.wrapping_add(i32::from(a) * i32::from(b));
            }
        }
        for (x, &sum) in sums.iter().enumerate() {
            emit(y * columns + x, W::from_integer(sum.into()) * scale);
        }
    }
    Ok(())
}
