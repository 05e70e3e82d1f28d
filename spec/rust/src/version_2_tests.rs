//! Version 2, entries, changes and writing in place, on messages spelled out byte by byte.

use crate::base::Base;
use crate::generator::word_pairs;
use crate::preamble::Version;
use crate::record::{Kind, RecordWriter};
use crate::*;

type Record = (Kind, Vec<u8>);

const STATE: &[u8] = b"step 7";
/// bfloat16 with the exponents 127, 1, 127, 1, 128, 0, 127, 1 in part 0, and 127, 1 in part 1.
const OLD: [u16; 10] = [
    0x3F80, 0x0080, 0xBF80, 0x8081, 0x4000, 0, 0x3F81, 0x0082, 0x3F80, 0x0080,
];
const NEW: [u16; 10] = [
    0x3F80, 0x0080, 0xBF7F, 0x8181, 0x4001, 0, 0x3F81, 0x0082, 0x3F80, 0x0083,
];
/// The dtype, rank and shape of those.
const TEN: &[u8] = &[3, 1, 10];

fn bytes(elements: &[u16]) -> Vec<u8> {
    elements.iter().flat_map(|e| e.to_le_bytes()).collect()
}

/// For parts of eight elements.
fn checks_of(elements: &[u16]) -> Vec<u8> {
    let check = |part| checks::check(checks::total(&bytes(part)));
    elements.chunks(8).flat_map(check).collect()
}

fn list(tensors: &[[u16; 10]]) -> Message {
    let tensor = |elements: &[u16; 10]| Tensor {
        name: String::new(),
        dtype: Dtype::Bfloat16,
        shape: vec![10],
        data: bytes(elements),
    };
    Message {
        structure: Structure::List,
        metadata: None,
        tensors: tensors.iter().map(tensor).collect(),
    }
}

fn tensor(number: u8, fields: &[&[u8]]) -> Record {
    (Kind::Tensor, [&[number, 0], &fields.concat()[..]].concat())
}

fn state() -> Record {
    (Kind::State, STATE.to_vec())
}

fn tie(number: u8, earlier: u8) -> Record {
    tensor(number, &[TEN, &[8, 4, earlier]])
}

fn framed(version: Version, structure: Structure, records: &[Record]) -> Vec<u8> {
    let mut writer = RecordWriter::new(version, structure);
    for (kind, body) in records {
        writer.write(*kind, body);
    }
    let mut end = vec![records.iter().filter(|r| r.0 == Kind::Tensor).count() as u8];
    varint::write(&mut end, writer.bytes.len() as u64);
    writer.write(Kind::End, &end);
    writer.bytes
}

fn message(records: &[Record]) -> Vec<u8> {
    framed(Version::Two, Structure::List, records)
}

fn reader(base: Option<&Message>, max_bytes: u64) -> Reader<'_> {
    let limits = Limits {
        max_bytes,
        ..Limits::default()
    };
    Reader::from(Decoder {
        limits,
        base,
        coders: None,
    })
    .with_state(STATE)
}

fn refusal<T>(result: Result<T, DecodeError>) -> Option<Refusal> {
    result.err().map(|error| error.refusal)
}

fn elements(result: Result<CompactMessage, DecodeError>) -> Vec<Elements> {
    result
        .unwrap()
        .tensors
        .into_iter()
        .map(|t| t.elements)
        .collect()
}

fn entries(positions: &[u64], elements: &[u16]) -> Entries {
    Entries {
        positions: positions.to_vec(),
        data: bytes(elements),
    }
}

fn apply(input: &[u8], held: &mut Message) -> Result<CompactMessage, DecodeError> {
    let mut targets: Vec<_> = held.tensors.iter_mut().map(TensorMut::from).collect();
    reader(None, 1 << 12).apply(input, held.structure, &mut targets)
}

/// Where the first segment of `patch()` starts.
const SEGMENT: usize = 24;

/// A shared `offset` patch from `OLD` to `NEW`.
fn patch() -> Vec<Record> {
    let by_exponent: &[&[u8]] = &[
        &[0, 6, 5, 0, 8, 3],
        // The middle class is empty. The first has position 3, and the last has 2 and 4.
        &[3, 2, 127, 1, 0],
        &[0, 8, 1, 0, 8, 1, 0],
        // The steps are 511, then 0 and 1.
        &[0, 8, 0xFF, 0, 8, 1],
        &[0, 8, 0, 1, 0, 0],
    ];
    let header: &[u8] = &[0x1A, 0x0A, 2];
    vec![
        tensor(
            0,
            &[
                TEN,
                header,
                &checks_of(&OLD),
                &checks_of(&NEW),
                &by_exponent.concat(),
            ],
        ),
        (Kind::Segment, vec![0, 0x80, 0, 0, 9, 1, 13, 6, 0]),
    ]
}

/// A shared patch that replaces element 9 of `OLD` with 0x1234.
fn replace_patch() -> Record {
    let mut new = OLD;
    new[9] = 0x1234;
    let segment: &[u8] = &[0x80, 0, 0, 9, 1, 3, 0x34, 0x12];
    tensor(
        0,
        &[
            TEN,
            &[0x1A, 0x0A, 0],
            &checks_of(&OLD),
            &checks_of(&new),
            segment,
        ],
    )
}

/// A shared sparse tensor: two `add` layers, at 1 and 5 then 5 and 7, and zeros put at 0 and 7.
fn sparse() -> Vec<Record> {
    let ones = bytes(&[0x3F80; 2]);
    vec![
        tensor(
            0,
            &[
                TEN,
                &[0x39, 8, 1, 1, 0],
                &[0x40, 1, 0, 2, 0, 8, 1, 5, 3],
                &ones,
            ],
        ),
        (
            Kind::Segment,
            [&[0, 0x41, 4, 0, 2, 0, 8, 0xA0, 0, 3], &ones[..]].concat(),
        ),
        (
            Kind::Segment,
            vec![0, 0xC2, 3, 0, 2, 0, 8, 0, 6, 3, 0, 0, 0, 0],
        ),
    ]
}

/// Shared, with no checks: 5 is put at position 1, and then positions 0 and 1 gain 1.
fn two_layers() -> Vec<Record> {
    vec![
        state(),
        tensor(0, &[TEN, &[0x2A, 8, 0, 2], &[0, 0, 0, 1, 1, 3, 5, 0]]),
        (Kind::Segment, vec![0, 0x81, 0, 0, 0, 2, 13, 2, 0, 2, 0]),
    ]
}

#[test]
fn a_patch_decodes_and_gives_its_changes() {
    let (input, base) = (message(&patch()), list(&[OLD]));
    let reader = reader(Some(&base), 1 << 12);
    assert_eq!(reader.decode(&input), Ok(list(&[NEW])));
    let changes = entries(&[2, 3, 4, 9], &[0xBF7F, 0x8181, 0x4001, 0x0083]);
    assert_eq!(
        elements(reader.changes(&input)),
        [Elements::Changes(changes)]
    );
    assert_eq!(
        elements(reader.entries(&input)),
        [Elements::Dense(bytes(&NEW))]
    );
}

#[test]
fn a_one_byte_key_is_twice_the_element() {
    let (old, new) = ([0x81u8, 0x02, 0x01], [0x81u8, 0x02, 0x00]);
    let sums = [old, new].map(|part| checks::check(checks::total(&part)));
    // With a bound of 3, the keys 2, 4 and 2 make position 2 the second member of class 0.
    let segment: &[u8] = &[0xC0, 6, 5, 1, 2, 3, 1, 0, 1, 1, 0, 0];
    let input = message(&[tensor(
        0,
        &[&[19, 1, 3, 0x1A, 2, 2], sums.as_flattened(), segment],
    )]);
    let mut data = old;
    let target = TensorMut {
        name: "",
        dtype: Dtype::Float8E8m0fnu,
        shape: &[3],
        data: &mut data,
    };
    Reader::default()
        .apply(&input, Structure::Single, &mut [target])
        .unwrap();
    assert_eq!(data, new);
}

#[test]
fn applying_skips_the_parts_that_are_done() {
    let input = message(&patch());
    let mut half = NEW;
    half[9] = OLD[9];
    for (start, written) in [(OLD, &[2, 3, 4, 9][..]), (half, &[9]), (NEW, &[])] {
        let mut held = list(&[start]);
        let new: Vec<u16> = written.iter().map(|&p| NEW[p as usize]).collect();
        assert_eq!(
            elements(apply(&input, &mut held)),
            [Elements::Changes(entries(written, &new))]
        );
        assert_eq!(held, list(&[NEW]));
    }
    let base = list(&[half]);
    let reader = reader(Some(&base), 1 << 12);
    assert_eq!(refusal(reader.decode(&input)), Some(Refusal::BaseCheck));
    assert_eq!(refusal(reader.changes(&input)), Some(Refusal::BaseCheck));
}

#[test]
fn applying_is_all_or_nothing() {
    let input = message(&[patch(), vec![tie(1, 0)]].concat());
    let mut other = OLD;
    other[8] = 0;
    let longer = [&input[..], &[0]].concat();
    for (input, start, expected) in [
        (&input[..], &[OLD, other][..], Refusal::BaseCheck),
        (&input, &[OLD], Refusal::BaseTensor),
        (&input[..input.len() - 1], &[OLD, OLD], Refusal::Truncated),
        (&longer, &[OLD, OLD], Refusal::Trailing),
    ] {
        let mut held = list(start);
        assert_eq!(refusal(apply(input, &mut held)), Some(expected));
        assert_eq!(held, list(start));
    }
    let mut held = list(&[NEW, OLD, other]);
    apply(&input, &mut held).unwrap();
    assert_eq!(held, list(&[NEW, NEW, other]));
}

#[test]
fn applying_finds_tensors_by_name() {
    let body = [&[0, 1, b'a'], TEN, &[0]].concat();
    let input = framed(Version::One, Structure::Mapping, &[(Kind::Tensor, body)]);
    let mapping = |names: [&str; 2], tensors| {
        let mut held = list(tensors);
        held.structure = Structure::Mapping;
        (held.tensors[0].name, held.tensors[1].name) = (names[0].into(), names[1].into());
        held
    };
    let mut held = mapping(["b", "a"], &[OLD, OLD]);
    apply(&input, &mut held).unwrap();
    assert_eq!(held, mapping(["b", "a"], &[OLD, [0; 10]]));

    let mut short = held.clone();
    short.tensors[1].data.pop();
    for mut held in [
        short,
        mapping(["a", "a"], &[OLD, OLD]),
        mapping(["b", "c"], &[OLD, OLD]),
    ] {
        assert_eq!(refusal(apply(&input, &mut held)), Some(Refusal::BaseTensor));
    }
}

#[test]
fn a_list_goes_by_place_whatever_its_names() {
    let named = |tensors| {
        let mut held = list(tensors);
        (held.tensors[0].name, held.tensors[1].name) = ("b".into(), "a".into());
        held
    };
    let mut held = named(&[OLD, OLD]);
    apply(&message(&[tensor(0, &[TEN, &[0]])]), &mut held).unwrap();
    assert_eq!(held, named(&[[0; 10], OLD]));
}

#[test]
fn a_state_record_must_match() {
    let input = message(&[state()]);
    assert_eq!(reader(None, 0).decode(&input), Ok(list(&[])));
    assert_eq!(refusal(decode(&input)), Some(Refusal::State));
    let other = Reader::default().with_state(b"step 77");
    assert_eq!(refusal(other.changes(&input)), Some(Refusal::State));
    assert_eq!(other.decode(&message(&[])), Ok(list(&[])));
}

#[test]
fn replacements_need_no_base_after_a_state_record() {
    let reader = reader(None, 1 << 12);
    let input = message(&[state(), replace_patch(), tie(1, 0)]);
    let changes = Elements::Changes(entries(&[9], &[0x1234]));
    assert_eq!(elements(reader.changes(&input)), [changes.clone(), changes]);
    assert_eq!(refusal(reader.decode(&input)), Some(Refusal::BaseTensor));
    assert_eq!(refusal(reader.entries(&input)), Some(Refusal::BaseTensor));
    for records in [
        vec![replace_patch()],
        [vec![state()], patch()].concat(),
        two_layers(),
    ] {
        assert_eq!(
            refusal(reader.changes(&message(&records))),
            Some(Refusal::BaseTensor)
        );
    }
    let digest = (
        Kind::Base,
        Base::new(&list(&[OLD])).unwrap().digest().to_vec(),
    );
    let input = message(&[digest, state(), replace_patch()]);
    assert_eq!(refusal(reader.changes(&input)), Some(Refusal::BaseDigest));
}

#[test]
fn a_later_layer_builds_on_an_earlier_change() {
    let changes = apply(&message(&two_layers()), &mut list(&[OLD]));
    assert_eq!(
        elements(changes),
        [Elements::Changes(entries(&[0, 1], &[0x3F81, 6]))]
    );
}

#[test]
fn a_based_tie_differs_from_its_own_base() {
    let add_one = tensor(0, &[TEN, &[0x1A, 8, 2], &[0x80, 0, 0, 9, 1, 13, 2, 0]]);
    let (mut first, mut second) = (OLD, NEW);
    (first[9], second[9]) = (0x0081, 0x0084);
    let found =
        reader(Some(&list(&[OLD, NEW])), 1 << 12).decode(&message(&[state(), add_one, tie(1, 0)]));
    assert_eq!(found, Ok(list(&[first, second])));
}

#[test]
fn entries_are_the_union_of_the_layers() {
    let input = message(&[sparse(), vec![tie(1, 0)]].concat());
    let union = Elements::Sparse(entries(&[0, 1, 5, 7], &[0, 0x3F80, 0x4000, 0]));
    assert_eq!(
        elements(Reader::default().entries(&input)),
        [union.clone(), union]
    );
    let dense = [0, 0x3F80, 0, 0, 0, 0x4000, 0, 0, 0, 0];
    assert_eq!(decode(&input), Ok(list(&[dense, dense])));
    let mut held = list(&[OLD, NEW]);
    apply(&input, &mut held).unwrap();
    assert_eq!(held, list(&[dense, dense]));
}

#[test]
fn entries_shared_records_and_ties_count_against_max_bytes() {
    let input = message(&[sparse(), vec![tie(1, 0)]].concat());
    let records: u64 = sparse().iter().map(|(_, body)| body.len() as u64).sum();
    let (dense, listed) = (2 * (20 + records), 2 * (6 * (8 + 2) + 2 + records));
    assert_eq!(refusal(reader(None, dense).decode(&input)), None);
    assert_eq!(
        refusal(reader(None, dense - 1).decode(&input)),
        Some(Refusal::LimitBytes)
    );
    assert_eq!(refusal(reader(None, listed).entries(&input)), None);
    assert_eq!(
        refusal(reader(None, listed - 1).entries(&input)),
        Some(Refusal::LimitBytes)
    );
}

#[test]
fn entries_count_a_dense_tensor_and_a_bitmap() {
    let dense = tensor(0, &[TEN, &[0]]);
    let segment: &[u8] = &[0xC0, 4, 0, 1, 0, 8, 1, 0, 0, 0, 0, 0, 0, 0, 0, 3, 7, 0];
    let one_of_72 = tensor(0, &[&[3, 1, 72], &[0x11, 0], segment]);
    for (record, bytes) in [(dense, 20), (one_of_72, 8 + 2 + 9)] {
        let input = message(&[record]);
        assert_eq!(refusal(reader(None, bytes).entries(&input)), None);
        assert_eq!(
            refusal(reader(None, bytes - 1).entries(&input)),
            Some(Refusal::LimitBytes)
        );
    }
}

#[test]
fn entries_never_take_the_dense_size() {
    let mut huge = Vec::new();
    varint::write(&mut huge, 1 << 60);
    let position = (1u64 << 59).to_le_bytes();
    let input = message(&[tensor(
        0,
        &[
            &[3, 1],
            &huge,
            &[0x11, 0, 0xC0, 2, 0, 1, 0, 64],
            &position,
            &[3, 7, 0],
        ],
    )]);
    assert_eq!(
        elements(reader(None, 10).entries(&input)),
        [Elements::Sparse(entries(&[1 << 59], &[7]))]
    );
}

#[test]
fn new_dtypes_are_bits() {
    for id in 17..=31 {
        let size = Dtype::from_id(id, Version::Two).unwrap().size();
        // Planes, which are not rotated since these are not floats.
        let planes = [0, 8, 0xFE].repeat(size);
        let input = message(&[tensor(
            0,
            &[&[id, 0, 0x10, 0, 0xC0, 0, 0, 0x80 | id], &planes],
        )]);
        let found = decode(&input).unwrap().tensors.remove(0);
        assert_eq!(found.data, vec![0xFE; size]);
        let add = message(&[tensor(0, &[&[id, 0, 0x10, 1]])]);
        assert_eq!(refusal(decode(&add)), Some(Refusal::LayerUse));
        let written = Encoder::new(Structure::List).raw("", found.dtype, &[], &found.data);
        assert_eq!(written, Err(EncodeError::DtypeTooNew(found.dtype)));
    }
}

#[test]
fn version_1_has_none_of_version_2() {
    for (record, expected) in [
        (state(), Refusal::RecordKind),
        (tensor(0, &[&[17, 0, 0]]), Refusal::Dtype),
        (
            tensor(0, &[TEN, &[0x10, 0, 0xC0, 0, 0, 17]]),
            Refusal::Dtype,
        ),
        (tensor(0, &[TEN, &[8, 0]]), Refusal::TensorFlags),
        (
            tensor(0, &[TEN, &[0x10, 0, 0xC0, 6, 0]]),
            Refusal::IndexEncoding,
        ),
        (
            tensor(0, &[TEN, &[0x10, 0, 0xC0, 0, 5]]),
            Refusal::ValueBlock,
        ),
    ] {
        let read = |version| {
            let input = framed(version, Structure::List, std::slice::from_ref(&record));
            refusal(reader(None, 1 << 12).decode(&input))
        };
        assert_eq!(read(Version::One), Some(expected));
        assert_ne!(
            read(Version::Two).map(Refusal::class),
            Some(Class::Unsupported)
        );
    }
}

#[test]
fn every_path_gives_each_refusal() {
    use Refusal::*;
    let bare = |fields: &[u8]| vec![tensor(0, &[TEN, fields])];
    let edited = |at: usize, byte: u8| {
        let mut records = patch();
        records[0].1[at] = byte;
        records
    };
    let after_shared = |record| [bare(&[8, 8]), vec![record]].concat();
    let steps_outside_a_patch = vec![state(), tensor(0, &[TEN, &[0x12, 2, 0xC0, 6, 5]])];
    let cases = [
        (vec![(Kind::State, vec![])], StateName),
        (vec![(Kind::State, vec![0; 256])], StateName),
        (vec![state(), state()], RecordOrder),
        (after_shared(state()), RecordOrder),
        (vec![tensor(0, &[&[32, 0, 0]])], Dtype),
        (bare(&[8, 3]), TensorFlags),
        (bare(&[8, 0x80]), TensorFlags),
        (bare(&[8, 1]), Checks),
        (bare(&[8, 0x10]), Checks),
        (bare(&[0x0A, 0]), BaseRecord),
        (bare(&[0x0A, 2]), LayerUse),
        (bare(&[0x0A, 1, 0, 0, 0, 0]), BodyShort),
        (bare(&[0x0A, 0x11, 0, 0, 0, 0]), BaseCheck),
        (vec![tie(0, 0)], Tie),
        ([bare(&[0]), vec![tie(1, 0)]].concat(), Tie),
        ([after_shared(tie(1, 0)), vec![tie(2, 1)]].concat(), Tie),
        (after_shared(tensor(1, &[TEN, &[9, 4, 0]])), Tie),
        (after_shared(tensor(1, &[TEN, &[8, 12, 0]])), Tie),
        (after_shared(tensor(1, &[TEN, &[8, 4, 0, 0]])), BodyLong),
        (edited(7, 1), LayerUse),
        (edited(7, 0), BlockUse),
        (edited(SEGMENT - 1, !patch()[0].1[SEGMENT - 1]), ResultCheck),
        (edited(SEGMENT + 1, 3), BlockUse),
        (edited(SEGMENT + 2, 0), BlockUse),
        (steps_outside_a_patch, BlockUse),
        (edited(SEGMENT + 4, 9), SegmentRange),
        (edited(SEGMENT + 6, 0), Classes),
        (edited(SEGMENT + 6, 17), Classes),
        (edited(SEGMENT + 7, 0), Classes),
        (edited(SEGMENT + 8, 2), Classes),
        (edited(SEGMENT + 10, 3), Classes),
        (edited(SEGMENT + 12, 25), Width),
        (edited(SEGMENT + 13, 4), Positions),
    ];
    let base = list(&[OLD; 3]);
    let reader = reader(Some(&base), 1 << 12);
    for (i, (records, expected)) in cases.into_iter().enumerate() {
        let input = message(&records);
        let found = [
            refusal(reader.decode(&input)),
            refusal(reader.entries(&input)),
            refusal(reader.changes(&input)),
            refusal(apply(&input, &mut base.clone())),
        ];
        assert_eq!(found, [Some(expected); 4], "case {i}");
    }
    let other_shape = message(&after_shared(tensor(1, &[&[3, 2, 10, 1, 8, 4, 0]])));
    assert_eq!(refusal(decode(&other_shape)), Some(Tie));
}

/// The checksums are valid, so that the damage reaches the code behind them.
#[test]
fn damaged_messages_are_applied_as_they_decode_or_not_at_all() {
    let mut randoms = word_pairs(2);
    let mut random = |below: usize| randoms.next().unwrap() as usize % below;
    let base = list(&[OLD, OLD]);
    let mut accepted = 0;
    for mut original in [
        patch(),
        vec![state(), replace_patch()],
        sparse(),
        two_layers(),
    ] {
        original.push(tie(1, 0));
        for _ in 0..10_000 {
            let mut records = original.clone();
            for _ in 0..=random(2) {
                let body = &mut records[random(original.len())].1;
                let at = random(body.len());
                match random(4) {
                    0 => body[at] = random(256) as u8,
                    1 => body[at] = random(11) as u8,
                    2 => body[at] ^= 1 << random(8),
                    _ => {
                        let mut extreme = Vec::new();
                        varint::write(&mut extreme, u64::MAX >> random(64));
                        body.splice(at..=at, extreme);
                    }
                }
            }
            let input = message(&records);
            let _ = reader(None, 1 << 12).changes(&input);
            let mut held = base.clone();
            let applied = apply(&input, &mut held).is_ok();
            match reader(Some(&base), 1 << 12).decode(&input) {
                Ok(plain) if applied => assert_eq!(held, plain),
                Ok(plain) => assert!(
                    held == base
                        && plain
                            .tensors
                            .iter()
                            .any(|t| t.dtype != Dtype::Bfloat16 || t.shape != [10])
                ),
                // A part with no changes has its result check, so its base check may be damaged.
                Err(error) if applied => assert_eq!(error.refusal, Refusal::BaseCheck),
                Err(_) => assert_eq!(held, base),
            }
            accepted += usize::from(applied);
        }
    }
    assert!(accepted > 500, "{accepted}");
}
