//! Section 4: the chain of records.

use crate::body::Body;
use crate::crc32c::crc32c;
use crate::preamble::{self, Structure, Version};
use crate::refusal::{require, Refusal, Result};
use crate::varint::little_endian;

const HEADER_BYTES: usize = 12;
pub const MAX_BODY_BYTES: usize = (1 << 24) - 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Tensor = 1,
    Segment = 2,
    End = 3,
    Base = 4,
    State = 5,
    Metadata = 128,
}

fn link(offset: usize, previous: u32, checksum_length_kind: &[u8]) -> u32 {
    crc32c(&[
        &(offset as u64).to_le_bytes(),
        &previous.to_le_bytes(),
        checksum_length_kind,
    ])
}

pub struct RecordReader<'a> {
    input: &'a [u8],
    version: Version,
    max_record_bytes: u64,
    link: u32,
    /// Where the current record starts.
    pub start: usize,
    /// Where the current record ends.
    pub end: usize,
    pub body: Body<'a>,
}

impl<'a> RecordReader<'a> {
    /// `input` starts with a preamble that has been checked.
    pub fn new(input: &'a [u8], version: Version, max_record_bytes: u64) -> Self {
        RecordReader {
            input,
            version,
            max_record_bytes,
            link: crc32c(&[&input[..preamble::LENGTH]]),
            start: 0,
            end: preamble::LENGTH,
            body: Body::new(&[], 0, version),
        }
    }

    /// Moves to the next record of an assigned kind.
    pub fn advance(&mut self) -> Result<Kind> {
        loop {
            let (kind, bytes) = self.check_next()?;
            let kind = match kind {
                1 => Kind::Tensor,
                2 => Kind::Segment,
                3 => Kind::End,
                4 => Kind::Base,
                5 if self.version >= Version::Two => Kind::State,
                128 => Kind::Metadata,
                129.. => continue,
                _ => return Err(Refusal::RecordKind),
            };
            self.body = Body::new(bytes, self.start + HEADER_BYTES, self.version);
            return Ok(kind);
        }
    }

    fn check_next(&mut self) -> Result<(u8, &'a [u8])> {
        self.start = self.end;
        // A fault in the framing is reported at the start of its record.
        self.body = Body::new(&[], self.start, self.version);
        let (header, rest) = self.input[self.start..]
            .split_at_checked(HEADER_BYTES)
            .ok_or(Refusal::Truncated)?;
        self.link = link(self.start, self.link, &header[4..]);
        require(header[..4] == self.link.to_le_bytes(), Refusal::Link)?;
        let length = little_endian(&header[8..11]);
        require(length <= self.max_record_bytes, Refusal::LimitRecord)?;
        let bytes = rest.get(..length as usize).ok_or(Refusal::Truncated)?;
        let checksum = crc32c(&[&header[8..], bytes]);
        require(header[4..8] == checksum.to_le_bytes(), Refusal::Checksum)?;
        self.end = self.start + HEADER_BYTES + bytes.len();
        Ok((header[11], bytes))
    }
}

#[derive(Debug)]
pub struct RecordWriter {
    pub bytes: Vec<u8>,
    link: u32,
}

impl RecordWriter {
    pub fn new(version: Version, structure: Structure) -> Self {
        let bytes = preamble::write(version, structure);
        RecordWriter {
            link: crc32c(&[&bytes]),
            bytes,
        }
    }

    pub fn write(&mut self, kind: Kind, body: &[u8]) {
        assert!(
            body.len() <= MAX_BODY_BYTES,
            "the encoder bounds every body"
        );
        let length_kind = (body.len() as u32 | (kind as u32) << 24).to_le_bytes();
        let checksum = crc32c(&[&length_kind, body]).to_le_bytes();
        let fields = [checksum, length_kind];
        self.link = link(self.bytes.len(), self.link, fields.as_flattened());
        self.bytes.extend(self.link.to_le_bytes());
        self.bytes.extend(fields.as_flattened());
        self.bytes.extend(body);
    }
}
