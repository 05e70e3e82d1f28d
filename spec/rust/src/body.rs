//! Section 4: the fields of a record's body.

use crate::memory;
use crate::preamble::Version;
use crate::real::Real;
use crate::refusal::{require, Refusal, Result};
use crate::varint;

#[derive(Clone)]
pub struct Body<'a> {
    /// That of the message, which decides the ids and bits that are assigned.
    pub version: Version,
    rest: &'a [u8],
    rest_offset: usize,
    field_offset: usize,
}

impl<'a> Body<'a> {
    /// `offset` is that of `bytes` in the message.
    pub fn new(bytes: &'a [u8], offset: usize, version: Version) -> Self {
        Body {
            version,
            rest: bytes,
            rest_offset: offset,
            field_offset: offset,
        }
    }

    /// Where the last field read begins: the offset that a refusal reports.
    pub fn field_offset(&self) -> usize {
        self.field_offset
    }

    pub fn remaining(&self) -> u64 {
        self.rest.len() as u64
    }

    pub fn bytes(&mut self, length: u64) -> Result<&'a [u8]> {
        self.field_offset = self.rest_offset;
        require(length <= self.remaining(), Refusal::BodyShort)?;
        let (field, rest) = self.rest.split_at(length as usize);
        self.rest = rest;
        self.rest_offset += field.len();
        Ok(field)
    }

    pub fn u8(&mut self) -> Result<u8> {
        Ok(self.bytes(1)?[0])
    }

    pub fn unsigned(&mut self, bytes: u64) -> Result<u64> {
        self.bytes(bytes).map(varint::little_endian)
    }

    pub fn varint(&mut self) -> Result<u64> {
        self.field_offset = self.rest_offset;
        let (value, length) = varint::read(self.rest)?;
        self.bytes(length as u64)?;
        Ok(value)
    }

    pub fn real<W: Real>(&mut self) -> Result<W> {
        W::widen(W::DTYPE, self.unsigned(W::DTYPE.size() as u64)?).ok_or(Refusal::NotFinite)
    }

    pub fn reals<W: Real>(&mut self, count: u64) -> Result<Vec<W>> {
        // The count is untrusted, so the bytes must be present before anything is allocated.
        self.field_offset = self.rest_offset;
        require(
            count <= self.remaining() / W::DTYPE.size() as u64,
            Refusal::BodyShort,
        )?;
        memory::generated(count as usize, |_| self.real())
    }

    pub fn finish(&mut self) -> Result<()> {
        if !self.rest.is_empty() {
            self.field_offset = self.rest_offset;
            return Err(Refusal::BodyLong);
        }
        Ok(())
    }
}
