//! The encoder, checked through the decoder.

use gradwire::{decode, top_k, Affine, Class, Decoder, Dtype, EncodeError, Encoder, Structure};

fn noise(length: usize) -> Vec<f32> {
    let mut state = 1u32;
    let next = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state as i32 as f32 / i32::MAX as f32).powi(3)
    };
    std::iter::repeat_with(next).take(length).collect()
}

fn round_trip(add: impl FnOnce(&mut Encoder) -> Result<(), EncodeError>) -> Vec<f32> {
    let mut encoder = Encoder::new(Structure::Single);
    add(&mut encoder).unwrap();
    decode(&encoder.finish().unwrap()).unwrap().tensors[0]
        .to_f32()
        .unwrap()
}

fn assert_close(found: &[f32], expected: &[f32], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    for (&a, &b) in found.iter().zip(expected) {
        assert!(
            (f64::from(a) - f64::from(b)).abs() <= tolerance,
            "{a} for {b}"
        );
    }
}

#[test]
fn raw_keeps_every_bit_and_the_metadata() {
    let tensors: [(&str, Dtype, &[u64], &[u8]); 4] = [
        ("nan", Dtype::Float16, &[2], &[0x01, 0xFE, 0x00, 0x80]),
        ("", Dtype::Complex128, &[], &[7; 16]),
        ("empty", Dtype::Int8, &[3, 0], &[]),
        ("größe", Dtype::Bool, &[1, 2], &[1, 0]),
    ];
    let mut encoder = Encoder::with_metadata(Structure::Mapping, &[0x80]).unwrap();
    for (name, dtype, shape, data) in tensors {
        encoder.raw(name, dtype, shape, data).unwrap();
    }
    let message = decode(&encoder.finish().unwrap()).unwrap();
    let found = message
        .tensors
        .iter()
        .map(|t| (&t.name[..], t.dtype, &t.shape[..], &t.data[..]));
    assert_eq!(found.collect::<Vec<_>>(), tensors);
    assert_eq!(message.metadata, Some(vec![0x80]));
}

#[test]
fn affine_stays_within_half_a_step() {
    let values = noise(1000);
    for bits in 1..=16 {
        for group in [0, 1, 33, usize::MAX] {
            let found = round_trip(|e| e.affine("", &[10, 100], &values, Affine { bits, group }));
            assert_close(&found, &values, 1.0 / f64::from((1 << bits) - 1) + 1e-6);
        }
    }
}

#[test]
fn affine_survives_extreme_values() {
    for values in [
        [0.0, 0.0],
        [f32::MIN, f32::MAX],
        [1e-45, -3e-45],
        [5.0, 5.0],
    ] {
        for bits in [1, 8, 16] {
            let found = round_trip(|e| e.affine("", &[2], &values, Affine { bits, group: 0 }));
            assert_close(
                &found,
                &values,
                f64::from(values[1].abs()) / f64::from(bits) * 2.0,
            );
        }
    }
}

#[test]
fn sparse_takes_unsorted_indices_or_none() {
    let found = round_trip(|e| e.sparse("", &[4], &[3, 1], &[255.0, 7.0], Affine::default()));
    assert_eq!(found, [0.0, 7.0, 0.0, 255.0]);
    assert_eq!(
        round_trip(|e| e.sparse("", &[2], &[], &[], Affine::default())),
        [0.0; 2]
    );
}

#[test]
fn large_tensors_span_several_segments() {
    let (values, shape) = (noise(600_000), [600, 1000]);
    let bytes: Vec<u8> = values
        .iter()
        .flat_map(|value| value.to_le_bytes())
        .collect();
    assert_eq!(
        round_trip(|e| e.raw("", Dtype::Float32, &shape, &bytes)),
        values
    );
    assert_close(
        &round_trip(|e| e.affine("", &shape, &values, Affine::default())),
        &values,
        0.004,
    );

    let (indices, kept) = top_k(&values, 300_000).unwrap();
    let mut expected = vec![0.0; values.len()];
    indices
        .iter()
        .for_each(|&i| expected[i as usize] = values[i as usize]);
    let found = round_trip(|e| e.sparse("", &shape, &indices, &kept, Affine::default()));
    assert_close(&found, &expected, 0.004);
}

#[test]
fn top_k_gives_ties_to_the_lower_index() {
    let values = [1.0, -2.0, 2.0, 3.0, -2.0];
    assert_eq!(top_k(&values, 3), Ok((vec![1, 2, 3], vec![-2.0, 2.0, 3.0])));
    assert_eq!(top_k(&values, 0), Ok((vec![], vec![])));
    assert_eq!(top_k(&values, 9).unwrap().1, values);
    assert_eq!(top_k(&[0.0, f32::NAN], 1), Err(EncodeError::NotFinite(1)));
}

#[test]
fn bad_input_is_refused_and_leaves_no_trace() {
    use EncodeError::*;
    let affine = Affine::default();
    let mut e = Encoder::new(Structure::Mapping);
    assert_eq!(
        e.sparse("x", &[4], &[2, 0, 2], &[1.0; 3], affine),
        Err(RepeatedIndex(2))
    );
    assert_eq!(
        e.sparse("x", &[4], &[4], &[1.0], affine),
        Err(IndexOutOfRange(4))
    );
    assert_eq!(
        e.sparse("x", &[4], &[1], &[f32::INFINITY], affine),
        Err(NotFinite(0))
    );
    assert_eq!(
        e.sparse("x", &[4], &[1], &[], affine),
        Err(Length {
            expected: 1,
            found: 0
        })
    );
    assert_eq!(
        e.affine("x", &[1], &[1.0], Affine { bits: 17, ..affine }),
        Err(Bits(17))
    );
    assert_eq!(e.raw("x", Dtype::Bool, &[1], &[2]), Err(NotBool(0)));
    assert_eq!(e.raw("x", Dtype::Int8, &[0, 1 << 63], &[]), Err(Shape));
    assert_eq!(e.raw("x", Dtype::Int8, &[1], &[2]), Ok(()));
    assert_eq!(e.raw("x", Dtype::Int8, &[1], &[2]), Err(NameRepeated));
    assert_eq!(decode(&e.finish().unwrap()).unwrap().tensors.len(), 1);

    let mut single = Encoder::new(Structure::Single);
    assert_eq!(single.raw("x", Dtype::Int8, &[], &[0]), Err(NameUnexpected));
    assert_eq!(single.finish(), Err(Single));
}

#[test]
fn cuts_flips_and_extra_bytes_are_noticed() {
    let mut encoder = Encoder::new(Structure::List);
    encoder
        .affine("", &[20], &noise(20), Affine::default())
        .unwrap();
    let bytes = encoder.finish().unwrap();
    for i in 0..bytes.len() {
        assert_eq!(decode(&bytes[..i]).unwrap_err().class(), Class::Truncated);
        let mut flipped = bytes.clone();
        flipped[i] ^= 1;
        assert_ne!(decode(&flipped).unwrap_err().class(), Class::Truncated);
    }
    let twice = bytes.repeat(2);
    assert_eq!(decode(&twice).unwrap_err().offset, bytes.len());
    assert_eq!(
        Decoder::default().decode_first(&twice).unwrap().1,
        bytes.len()
    );
}
