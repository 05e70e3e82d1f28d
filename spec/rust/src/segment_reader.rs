//! Sections 5 and 5.5: the segments of one tensor, from its records or from those kept for a tie.

use crate::body::Body;
use crate::header::TensorHeader;
use crate::limits::Budget;
use crate::memory;
use crate::preamble::Version;
use crate::record::{Kind, RecordReader};
use crate::refusal::{require, Refusal, Result};
use crate::segment::Segment;

/// What section 11 counts for the position of an entry.
const POSITION_BYTES: u64 = 8;

pub struct SegmentReader<'r, 'a> {
    source: Source<'r, 'a>,
    previous: Option<Segment>,
}

enum Source<'r, 'a> {
    Message {
        records: &'r mut RecordReader<'a>,
        number: u64,
        budget: &'r mut Budget,
        listed: bool,
        kept: Option<&'r mut Vec<Body<'a>>>,
    },
    /// Keeping bodies spares each tie the checksums, and the optional records in between.
    Kept {
        body: Body<'a>,
        rest: std::slice::Iter<'r, Body<'a>>,
    },
}

impl<'r, 'a> SegmentReader<'r, 'a> {
    /// For tensor `number`, whose header has just been read. If it is `listed`, its segments count
    /// as entries. If it is shared, they go to `kept`.
    pub fn from_message(
        records: &'r mut RecordReader<'a>,
        number: u64,
        budget: &'r mut Budget,
        listed: bool,
        kept: Option<&'r mut Vec<Body<'a>>>,
    ) -> Self {
        SegmentReader {
            source: Source::Message {
                records,
                number,
                budget,
                listed,
                kept,
            },
            previous: None,
        }
    }

    pub fn from_kept(kept: &'r [Body<'a>], version: Version) -> Self {
        SegmentReader {
            source: Source::Kept {
                body: Body::new(&[], 0, version),
                rest: kept.iter(),
            },
            previous: None,
        }
    }

    /// The body that holds the current segment.
    pub fn body(&mut self) -> &mut Body<'a> {
        match &mut self.source {
            Source::Message { records, .. } => &mut records.body,
            Source::Kept { body, .. } => body,
        }
    }

    /// Closes the current segment, and reads the next up to its positions.
    pub fn next(&mut self, tensor: &TensorHeader) -> Result<Option<Segment>> {
        let previous = self.previous;
        if previous.map_or(tensor.layers.is_empty(), |segment| segment.last) {
            self.body().finish()?;
            return Ok(None);
        }
        self.previous = match &mut self.source {
            Source::Message {
                records,
                number,
                budget,
                listed,
                kept,
            } => {
                if previous.is_some() {
                    records.body.finish()?;
                    require(records.advance()? == Kind::Segment, Refusal::RecordOrder)?;
                    if kept.is_some() {
                        budget.count(records.body.remaining())?;
                    }
                    require(records.body.varint()? == *number, Refusal::TensorNumber)?;
                }
                if let Some(kept) = kept {
                    memory::push(kept, records.body.clone())?;
                }
                let segment = Segment::read(&mut records.body, tensor, previous)?;
                if *listed {
                    budget.count(bytes_as_entries(&segment, tensor))?;
                }
                Some(segment)
            }
            Source::Kept { body, rest } => match rest.next() {
                Some(next) => {
                    *body = next.clone();
                    Some(Segment::read(body, tensor, previous)?)
                }
                None => None,
            },
        };
        Ok(self.previous)
    }
}

/// A listed tensor has no `lowrank` block, so the count is at most `MAX_ENTRIES`.
fn bytes_as_entries(segment: &Segment, tensor: &TensorHeader) -> u64 {
    let bitmap = u64::from(segment.index_encoding.uses_bitmap()) * segment.span.div_ceil(8);
    segment.count * (POSITION_BYTES + tensor.dtype.size() as u64) + bitmap
}
