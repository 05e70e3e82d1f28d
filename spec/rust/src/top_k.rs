//! Choosing the entries of a sparse tensor.

use crate::encoder::{require_finite, EncodeError};

/// The `k` entries of largest magnitude, as ascending indices and their values.
///
/// Ties go to the lower index. If there are fewer than `k` values, all are returned.
pub fn top_k(values: &[f32], k: usize) -> Result<(Vec<u64>, Vec<f32>), EncodeError> {
    require_finite(values)?;
    let mut indices: Vec<usize> = (0..values.len()).collect();
    if k < indices.len() {
        indices.select_nth_unstable_by(k, |&a, &b| {
            values[b].abs().total_cmp(&values[a].abs()).then(a.cmp(&b))
        });
        indices.truncate(k);
        indices.sort_unstable();
    }
    Ok(indices.into_iter().map(|i| (i as u64, values[i])).unzip())
}
