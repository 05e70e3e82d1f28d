//! Section 10.2: `rotate`.

use crate::generator::word_pairs;
use crate::real::Real;

pub fn invert<W: Real>(sum: &mut [W], order: u32, seed: u64) {
    let mut rest = &mut *sum;
    while !rest.is_empty() {
        let m = order.min(rest.len().ilog2());
        let (block, after) = rest.split_at_mut(1 << m);
        hadamard(block, m);
        rest = after;
    }
    for (values, signs) in sum.chunks_mut(64).zip(word_pairs(seed)) {
        for (bit, value) in values.iter_mut().enumerate() {
            if signs >> bit & 1 == 1 {
                *value = -*value;
            }
        }
    }
}

fn hadamard<W: Real>(block: &mut [W], m: u32) {
    for h in (0..m).map(|pass| 1 << pass) {
        for pair in block.chunks_exact_mut(2 * h) {
            let (low, high) = pair.split_at_mut(h);
            for (a, b) in low.iter_mut().zip(high) {
                (*a, *b) = (*a + *b, *a - *b);
            }
        }
    }
    let scale = W::from_f64((1.0 / block.len() as f64).sqrt());
    block.iter_mut().for_each(|value| *value = *value * scale);
}
