//! Section 5.3, for only the positions that a tensor's segments reach.

use crate::bit_segment::BitSegment;
use crate::checks::Totals;
use crate::header::TensorHeader;
use crate::layer::LayerKind;
use crate::positions::Positions;
use crate::real::Real;
use crate::refusal::Result;
use crate::segment::Segment;
use crate::segment_reader::SegmentReader;
use crate::varint::store_little_endian;
use crate::{block, memory, Decoder, Entries};

/// Reads the segments of a sparse tensor.
pub fn sparse<W: Real>(
    segments: &mut SegmentReader,
    tensor: &TensorHeader,
    decoder: &Decoder,
) -> Result<Entries> {
    let mut sum = Union::new(1, Vec::new(), Vec::new());
    let mut next = segments.next(tensor)?;
    while let Some(segment) = next.filter(|s| tensor.layers[s.layer] == LayerKind::Add) {
        let positions = Positions::read(segments.body(), &segment, decoder)?;
        sum.prepare(&segment)?;
        block::read_reals(segments.body(), &segment, decoder, |i, value| {
            let total = &mut sum.entry(positions.get(i), &[W::ZERO])[0];
            *total = (*total + value).clamped();
        })?;
        next = segments.next(tensor)?;
    }

    let size = tensor.dtype.size();
    let (positions, sum) = sum.finish();
    let mut data = memory::filled(0, sum.len() * size)?;
    for (element, value) in data.chunks_exact_mut(size).zip(sum) {
        store_little_endian(element, tensor.dtype.narrow(value.into()));
    }
    let entries = Entries { positions, data };
    read_bit_layers(entries, next, segments, tensor, None, decoder)
}

/// Reads the segments of a based tensor that has no `add` layer.
///
/// If `in_place`, a part of a patch may have been applied already, and then gives no changes.
pub fn changes(
    segments: &mut SegmentReader,
    tensor: &TensorHeader,
    in_place: bool,
    decoder: &Decoder,
) -> Result<Entries> {
    let totals = (tensor.checks.zip(tensor.base))
        .map(|(checks, base)| Totals::of_base(checks, base, in_place))
        .transpose()?;
    let first = segments.next(tensor)?;
    let changes = read_bit_layers(
        Entries::default(),
        first,
        segments,
        tensor,
        totals.as_ref(),
        decoder,
    )?;
    if let Some((totals, base)) = totals.zip(tensor.base) {
        let size = tensor.dtype.size();
        let old = |position: u64| &base[position as usize * size..][..size];
        totals.compare_result(changes.iter(size).map(|(p, new)| (p, old(p), new)))?;
    }
    Ok(changes)
}

/// Applies `next` and the segments after it, all of `replace` or `offset` layers, to `entries`.
fn read_bit_layers(
    entries: Entries,
    mut next: Option<Segment>,
    segments: &mut SegmentReader,
    tensor: &TensorHeader,
    totals: Option<&Totals>,
    decoder: &Decoder,
) -> Result<Entries> {
    let size = tensor.dtype.size();
    let mut union = Union::new(size, entries.positions, entries.data);
    while let Some(segment) = next {
        let values = BitSegment::read(segments.body(), &segment, tensor, decoder)?;
        if !totals.is_some_and(|totals| totals.is_applied(segment.start)) {
            union.prepare(&segment)?;
            values.visit(|position, value| {
                // With no base every layer is `replace`, so the first bits do not matter.
                let initial = tensor
                    .base
                    .map_or(value, |base| &base[position as usize * size..][..size]);
                values.apply(value, union.entry(position, initial));
            })?;
        }
        next = segments.next(tensor)?;
    }
    let (positions, data) = union.finish();
    Ok(Entries { positions, data })
}

/// Entries that each layer is merged into in one pass, since its positions ascend.
struct Union<T> {
    /// The items in one entry's value.
    width: usize,
    layer: Option<usize>,
    /// The result of the layers before, of which `taken` entries have been merged.
    earlier: (Vec<u64>, Vec<T>),
    taken: usize,
    positions: Vec<u64>,
    values: Vec<T>,
}

impl<T: Copy> Union<T> {
    fn new(width: usize, positions: Vec<u64>, values: Vec<T>) -> Self {
        Union {
            width,
            layer: None,
            earlier: (Vec::new(), Vec::new()),
            taken: 0,
            positions,
            values,
        }
    }

    /// Makes room for a segment, so that `entry` and `finish` never allocate.
    fn prepare(&mut self, segment: &Segment) -> Result<()> {
        if self.layer.replace(segment.layer) != Some(segment.layer) {
            self.take_through(u64::MAX);
            self.earlier = (
                std::mem::take(&mut self.positions),
                std::mem::take(&mut self.values),
            );
            self.taken = 0;
        }
        let more = segment.count as usize + self.earlier.0.len() - self.taken;
        memory::reserve(&mut self.positions, more)?;
        memory::reserve(&mut self.values, more * self.width)
    }

    /// The value at `position`, which starts as `initial` if no earlier layer reached it.
    fn entry(&mut self, position: u64, initial: &[T]) -> &mut [T] {
        self.take_through(position);
        if self.positions.last() != Some(&position) {
            self.positions.push(position);
            self.values.extend_from_slice(initial);
        }
        let start = self.values.len() - self.width;
        &mut self.values[start..]
    }

    fn take_through(&mut self, last: u64) {
        let (positions, values) = &self.earlier;
        while let Some(&position) = positions.get(self.taken).filter(|&&p| p <= last) {
            self.positions.push(position);
            self.values
                .extend_from_slice(&values[self.taken * self.width..][..self.width]);
            self.taken += 1;
        }
    }

    fn finish(mut self) -> (Vec<u64>, Vec<T>) {
        self.take_through(u64::MAX);
        (self.positions, self.values)
    }
}
