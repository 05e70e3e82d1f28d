//! Section 10.1: `dct`.

use crate::memory;
use crate::real::Real;
use crate::refusal::Result;
use std::f64::consts::FRAC_PI_2;

pub fn invert<W: Real>(sum: &mut [W], rows: usize, tile: usize) -> Result<()> {
    let columns = sum.len() / rows;
    let (down, across) = (Matrices::new(rows, tile)?, Matrices::new(columns, tile)?);
    let mut t = memory::filled(W::ZERO, rows.min(tile) * columns.min(tile))?;
    for top in (0..rows).step_by(tile) {
        let h = tile.min(rows - top);
        for left in (0..columns).step_by(tile) {
            let w = tile.min(columns - left);
            let row = |i: usize| (top + i) * columns + left..(top + i) * columns + left + w;
            let (c_h, c_w) = (down.of_size(h), across.of_size(w));
            // Whole rows are accumulated at once; each sum still takes its products in order.
            for (i, t_row) in t.chunks_exact_mut(w).take(h).enumerate() {
                t_row.fill(W::ZERO);
                for u in 0..h {
                    add_multiple(t_row, c_h[u * h + i], &sum[row(u)]);
                }
            }
            for (i, t_row) in t.chunks_exact(w).take(h).enumerate() {
                let y_row = &mut sum[row(i)];
                y_row.fill(W::ZERO);
                for (&factor, c_row) in t_row.iter().zip(c_w.chunks_exact(w)) {
                    add_multiple(y_row, factor, c_row);
                }
            }
        }
    }
    Ok(())
}

fn add_multiple<W: Real>(sums: &mut [W], factor: W, row: &[W]) {
    for (sum, &value) in sums.iter_mut().zip(row) {
        *sum = *sum + factor * value;
    }
}

/// The matrices for the tiles along one axis: the full ones, and the smaller one at the edge.
struct Matrices<W> {
    full: Vec<W>,
    edge: Vec<W>,
}

impl<W: Real> Matrices<W> {
    fn new(length: usize, tile: usize) -> Result<Self> {
        let full = if length < tile {
            Vec::new()
        } else {
            matrix(tile)?
        };
        Ok(Matrices {
            full,
            edge: matrix(length % tile)?,
        })
    }

    fn of_size(&self, n: usize) -> &[W] {
        if self.full.len() == n * n {
            &self.full
        } else {
            &self.edge
        }
    }
}

/// The specification's `C_n`, in C order.
fn matrix<W: Real>(n: usize) -> Result<Vec<W>> {
    let cosines = memory::generated(4 * n, |m| Ok(cosine(m, n)))?;
    memory::generated(n * n, |index| {
        let (u, i) = (index / n, index % n);
        Ok(W::from_f64(match u {
            0 => (1.0 / n as f64).sqrt(),
            _ => (2.0 / n as f64).sqrt() * cosines[(2 * i + 1) * u % (4 * n)],
        }))
    })
}

/// The cosine of `pi * m / 2n`. `f64::cos` may differ between machines in the last bit.
fn cosine(m: usize, n: usize) -> f64 {
    let m = m.min(4 * n - m);
    if m > n {
        return -cosine(2 * n - m, n);
    }
    if m == n {
        return 0.0;
    }
    let x = FRAC_PI_2 * m as f64 / n as f64;
    let s = x * x;
    (1..=12)
        .rev()
        .fold(1.0, |c, j| 1.0 - c * s / f64::from((2 * j - 1) * 2 * j))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cosine_agrees_with_the_library() {
        assert_eq!(FRAC_PI_2.to_bits(), 0x3FF9_21FB_5444_2D18);
        for m in 0..28 {
            assert!((cosine(m, 7) - (FRAC_PI_2 * m as f64 / 7.0).cos()).abs() < 1e-14);
        }
    }

    #[test]
    fn keeps_energy_with_ragged_tiles() {
        let mut sum: Vec<f64> = (0..77).map(f64::from).collect();
        let energy = |values: &[f64]| values.iter().map(|v| v * v).sum::<f64>();
        let before = energy(&sum);
        invert(&mut sum, 7, 4).unwrap();
        assert!((energy(&sum) / before - 1.0).abs() < 1e-12);
    }
}
