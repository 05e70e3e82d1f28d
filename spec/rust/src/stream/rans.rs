//! Section 9.3: `rans`.

use super::contexts::Contexts;
use super::frequencies::Frequencies;
use super::token::Split;
use crate::bit_string::{BitReader, BitWriter};
use crate::body::Body;
use crate::refusal::{require, Refusal, Result};
use crate::{memory, varint};

const LEAST_STATE: u32 = 1 << 16;

/// A frequency table arranged for decoding.
struct Slots {
    freq: [u32; 256],
    cum: [u32; 256],
    tokens: Vec<u8>,
}

impl Slots {
    fn new(table: &Frequencies) -> Result<Self> {
        let mut tokens = memory::reserved(1 << table.resolution)?;
        for (token, frequency) in (0..=u8::MAX).zip(table.freq) {
            tokens.extend(std::iter::repeat_n(token, frequency as usize));
        }
        Ok(Slots {
            freq: table.freq,
            cum: table.cumulative(),
            tokens,
        })
    }
}

pub(super) fn read(
    body: &mut Body,
    n: usize,
    width: u32,
    contexts: Option<&Contexts>,
) -> Result<Vec<u64>> {
    let form = body.u8()?;
    require(form >> 6 == 0, Refusal::RansForm)?;
    let lanes = 1 << (form & 7);
    let split = Split {
        mantissa: (form >> 3).into(),
        shift: super::read_shift(body, width)?,
    };
    let side_length = body.varint()?;
    let word_count = body.varint()?;

    let mut side = BitReader::new(body.bytes(side_length)?);
    let table_count = contexts.map_or(1, |contexts| contexts.tables);
    let mut tables =
        memory::generated(table_count, |_| Frequencies::read(&mut side, split, width))?;
    let resolution = tables
        .iter()
        .fold(0, |greatest, table| table.resolution.max(greatest));
    let tables = memory::generated(table_count, |i| {
        tables[i].rescale(resolution);
        Slots::new(&tables[i])
    })?;

    let mut states = memory::generated(lanes, |_| {
        let state = body.unsigned(4)? as u32;
        require(state >= LEAST_STATE, Refusal::RansState)?;
        Ok(state)
    })?;
    let mut words = body.bytes(word_count.saturating_mul(2))?.chunks_exact(2);

    let symbols = memory::generated(n, |i| {
        let table = &tables[contexts.map_or(0, |contexts| contexts.table_of(i))];
        let x = &mut states[i & (lanes - 1)];
        let slot = *x & ((1 << resolution) - 1);
        let token = table.tokens[slot as usize];
        let t = usize::from(token);
        // The state cannot grow here, so it cannot overflow.
        *x = table.freq[t] * (*x >> resolution) + (slot - table.cum[t]);
        if *x < LEAST_STATE {
            *x = *x << 16 | varint::little_endian(words.next().ok_or(Refusal::RansWords)?) as u32;
        }
        // `extra` reaches 64 only when `top` is zero.
        let (top, extra) = split.top_and_extra(token);
        Ok(top.checked_shl(extra).unwrap_or(0) | side.read(extra)?)
    })?;
    require(words.next().is_none(), Refusal::RansWords)?;
    require(
        states.iter().all(|&state| state == LEAST_STATE),
        Refusal::RansState,
    )?;
    side.finish()?;
    Ok(symbols)
}

/// Writes a whole stream of at least one symbol, in one lane.
pub fn write(out: &mut Vec<u8>, symbols: &[u64]) {
    // A larger mantissa models the symbols more closely but needs a longer table.
    let shortest = [0, 2, 4, 7]
        .into_iter()
        .filter_map(|mantissa| encode(symbols, Split { mantissa, shift: 0 }))
        .min_by_key(Vec::len);
    out.extend(shortest.expect("mantissa 0 has a token for every symbol"));
}

fn encode(symbols: &[u64], split: Split) -> Option<Vec<u8>> {
    let tokens: Vec<u8> = symbols
        .iter()
        .map(|&symbol| split.token(symbol))
        .collect::<Option<_>>()?;
    let table = Frequencies::fit(&tokens);
    let mut side = BitWriter::default();
    table.write(&mut side);
    for (&symbol, &token) in symbols.iter().zip(&tokens) {
        side.write(symbol, split.top_and_extra(token).1);
    }
    let side = side.finish();

    // The decoder undoes these steps, so they run from the last symbol to the first.
    let cum = table.cumulative();
    let mut words = Vec::new();
    let mut x = LEAST_STATE;
    for token in tokens.into_iter().rev().map(usize::from) {
        let frequency = table.freq[token];
        if x >> (32 - table.resolution) >= frequency {
            words.push(x as u16);
            x >>= 16;
        }
        x = ((x / frequency) << table.resolution) + x % frequency + cum[token];
    }

    let width = super::least_width(symbols) as u8;
    let mut out = vec![
        super::RANS,
        width,
        (split.mantissa << 3) as u8,
        split.shift as u8,
    ];
    varint::write(&mut out, side.len() as u64);
    varint::write(&mut out, words.len() as u64);
    out.extend(side);
    out.extend(x.to_le_bytes());
    out.extend(words.into_iter().rev().flat_map(u16::to_le_bytes));
    Some(out)
}
