//! Section 8.4: `grid`.

use crate::body::Body;
use crate::real::Real;
use crate::refusal::{require, Refusal, Result};
use crate::varint::unzigzag;
use crate::{stream, Decoder};

const CENTROIDS: u8 = 3;
const TRELLIS: u8 = 4;
const NEXT: [[usize; 2]; 8] = [
    [0, 2],
    [7, 5],
    [1, 3],
    [6, 4],
    [2, 0],
    [5, 7],
    [3, 1],
    [4, 6],
];

pub fn read<W: Real>(
    body: &mut Body,
    count: u64,
    decoder: &Decoder,
    mut emit: impl FnMut(usize, W),
) -> Result<()> {
    let form = body.u8()?;
    require(form & !(CENTROIDS | TRELLIS) == 0, Refusal::GridForm)?;
    let step = body.real::<W>()?;
    let centroids = body.reals::<W>((form & CENTROIDS).into())?;
    let mut states = [0; 16];
    for (i, code) in stream::read(body, count, 30, decoder)?
        .into_iter()
        .enumerate()
    {
        let q = unzigzag(code);
        let mut level = q.unsigned_abs() as usize;
        let mut negative = q < 0;
        if form & TRELLIS != 0 {
            let state = states[i % 16];
            states[i % 16] = NEXT[state][level % 2];
            level = code as usize;
            negative = (level + state) % 2 == 1;
        }
        let magnitude = match level.checked_sub(1).and_then(|index| centroids.get(index)) {
            Some(&centroid) => centroid,
            None => W::from_integer(level as i64) * step,
        };
        emit(i, if negative { -magnitude } else { magnitude });
    }
    Ok(())
}
