//! Messages spelled out byte by byte, for the features that the encoder never writes.

use crate::base::Base;
use crate::generator::word_pairs;
use crate::preamble::Version;
use crate::record::{Kind, RecordWriter};
use crate::*;

const ONE: &[u8] = &1f32.to_le_bytes();
const TEN: &[u8] = &10f32.to_le_bytes();
/// Four float32 elements with one `add` layer.
const ADD: &[u8] = &[0, 0, 1, 1, 4, 0x10, 1];
/// Whole and last, dense, raw: float16 values 2, 0, 0, 0.
const IMPULSE: &[u8] = &[0xC0, 0, 0, 2, 0, 0x40, 0, 0, 0, 0, 0, 0];

fn base() -> Message {
    let data = [1.0, -0.0, f32::INFINITY, 4.0]
        .map(f32::to_le_bytes)
        .concat();
    let tensor = Tensor {
        name: String::new(),
        dtype: Dtype::Float32,
        shape: vec![4],
        data,
    };
    Message {
        structure: Structure::List,
        metadata: None,
        tensors: vec![tensor],
    }
}

/// A message of one tensor record, after a base record for `base()`.
fn message(body: &[u8]) -> Vec<u8> {
    let mut records = RecordWriter::new(Version::One, Structure::Single);
    records.write(Kind::Base, &Base::new(&base()).unwrap().digest());
    records.write(Kind::Tensor, body);
    let mut end = vec![1];
    varint::write(&mut end, records.bytes.len() as u64);
    records.write(Kind::End, &end);
    records.bytes
}

struct CopyPlugin;

impl ByteCoders for CopyPlugin {
    fn expand(
        &self,
        coder: ByteCoder,
        payload: &[u8],
        output: &mut [u8],
    ) -> Result<(), ExpandError> {
        if coder != ByteCoder::Plugin("c") {
            return Err(ExpandError::Missing);
        }
        if payload.len() != output.len() {
            return Err(ExpandError::Payload);
        }
        output.copy_from_slice(payload);
        Ok(())
    }
}

fn decode_body(body: &[u8], max_bytes: u64) -> Result<Message, DecodeError> {
    let limits = Limits {
        max_bytes,
        ..Limits::default()
    };
    Decoder {
        limits,
        base: Some(&base()),
        coders: Some(&CopyPlugin),
    }
    .decode(&message(body))
}

fn examples() -> Vec<(&'static str, Vec<u8>, [f32; 4])> {
    let zeros: &[u8] = &[0, 0];
    let table = [ADD, &[0xC0, 0, 2, 0, 2], ONE, TEN].concat();
    // Table 0 has only token 0 and table 1 only token 1, so the state never moves.
    let contexts = [
        3, 1, 2, 2, 0, 0, 1, 0b10, 0, 0, 0x38, 0, 5, 0, 0, 0, 0, 1, 1, 0, 0, 1, 0,
    ];
    let based_add = [0, 0, 1, 1, 4, 0x12, 1];
    let based_offset = [0, 0, 1, 1, 4, 0x12, 2, 0x80, 0, 0, 0, 1, 14, 0, 0, 0, 1];
    let dct = [0, 0, 1, 2, 2, 2, 0x14, 1, 0, 2];
    let rotate = [0, 0, 1, 1, 4, 0x14, 1, 1, 2, 0, 0, 0, 0, 0, 0, 0, 0];
    vec![
        (
            "table",
            [&table[..], &[0, 1, 0b0110]].concat(),
            [1.0, 10.0, 10.0, 1.0],
        ),
        (
            "rice",
            [&table[..], &[1, 1, 0, 1, 0b1_1110]].concat(),
            [10.0, 1.0, 1.0, 1.0],
        ),
        (
            "contexts",
            [&table[..], &contexts].concat(),
            [1.0, 1.0, 10.0, 10.0],
        ),
        (
            "plug-in",
            [&table[..], &[255, 1, 1, b'c', 1, 8]].concat(),
            [1.0, 1.0, 1.0, 10.0],
        ),
        (
            "bitmap",
            [ADD, &[0xC0, 4, 2, 2, 0, 4, 9, 0, 1], TEN, zeros].concat(),
            [10.0, 0.0, 0.0, 10.0],
        ),
        (
            "seeded",
            [ADD, &[0xC0, 5, 0, 1], &[0; 8], &[1], ONE].concat(),
            [0.0, 0.0, 0.0, 1.0],
        ),
        (
            "grid",
            [ADD, &[0xC0, 0, 3, 1], ONE, TEN, &[0, 4, 0x10, 0x52]].concat(),
            [0.0, -10.0, 10.0, -3.0],
        ),
        (
            "trellis",
            [ADD, &[0xC0, 0, 3, 4], ONE, &[0, 4, 0x10, 0x52]].concat(),
            [0.0, -1.0, 2.0, -5.0],
        ),
        (
            "lowrank",
            [
                ADD,
                &[0xC0, 0, 4, 2, 1],
                ONE,
                &[0, 2, 3, 0, 4, 0x12, 0, 4, 0x42],
            ]
            .concat(),
            [3.0, 6.0, -3.0, -6.0],
        ),
        (
            "planes",
            [ADD, &[0xC0, 0, 0, 0x83, 0, 1, 2, 0, 8, 127, 127, 128, 0]].concat(),
            [1.0, -1.0, 2.0, 0.0],
        ),
        (
            "based add",
            [&based_add, IMPULSE].concat(),
            [3.0, 0.0, f32::INFINITY, 4.0],
        ),
        (
            "offset",
            based_offset.to_vec(),
            [2.0, -0.0, f32::INFINITY, 4.0],
        ),
        ("dct", [&dct, IMPULSE].concat(), [1f32.next_down(); 4]),
        (
            "rotate",
            [&rotate, IMPULSE].concat(),
            [-1.0, 1.0, -1.0, 1.0],
        ),
    ]
}

#[test]
fn examples_decode_to_their_bits() {
    for (name, body, expected) in examples() {
        let data = decode_body(&body, 16).map(|mut message| message.tensors.remove(0).data);
        assert_eq!(data, Ok(expected.map(f32::to_le_bytes).concat()), "{name}");
    }
}

#[test]
fn a_refusal_points_at_its_field() {
    let body_offset = 6 + (12 + 32) + 12;
    let refused = |refusal, at: usize| {
        Err(DecodeError {
            refusal,
            offset: body_offset + at,
        })
    };
    assert_eq!(
        decode_body(&[0, 0, 17, 0, 0], 16),
        refused(Refusal::Dtype, 2)
    );
    assert_eq!(
        decode_body(&[0, 0, 1, 1, 5, 0], 16),
        refused(Refusal::LimitBytes, 4)
    );
    let exabytes = [&[0, 0, 12, 1][..], &[0x80; 8], &[0x40, 0]].concat();
    assert_eq!(
        decode_body(&exabytes, u64::MAX),
        refused(Refusal::LimitMemory, 13)
    );
    assert_eq!(
        decode_body(&[0, 0, 1, 0, 2], 16),
        refused(Refusal::BaseTensor, 4)
    );
    assert_eq!(
        decode_body(&[0, 0, 1, 0, 0, 0], 16),
        refused(Refusal::BodyLong, 5)
    );
    assert_eq!(
        decode(&message(&[0, 0, 1, 0, 0])).unwrap_err().refusal,
        Refusal::BaseDigest
    );
}

#[test]
fn a_failed_allocation_is_a_limit() {
    let mut body = vec![0, 0, Dtype::Uint8 as u8, 1];
    varint::write(&mut body, 1 << 62);
    body.push(0);
    assert_eq!(
        decode_body(&body, u64::MAX).unwrap_err().class(),
        Class::Limit
    );
}

/// The checksums are valid, so that the damage reaches the code behind them.
#[test]
fn damaged_bodies_never_panic() {
    let mut randoms = word_pairs(7);
    let mut random = |below: usize| randoms.next().unwrap() as usize % below;
    for (_, original, _) in examples() {
        for _ in 0..10_000 {
            let mut body = original.clone();
            for _ in 0..=random(3) {
                let at = random(body.len());
                match random(5) {
                    0 => body[at] = random(256) as u8,
                    1 => body[at] = random(6) as u8,
                    2 => body[at] ^= 1 << random(8),
                    3 => body.insert(at, random(256) as u8),
                    _ => {
                        let mut extreme = Vec::new();
                        varint::write(&mut extreme, u64::MAX >> random(64));
                        body.splice(at..=at, extreme);
                    }
                }
            }
            let _ = decode_body(&body, 1 << 12);
        }
    }
}
