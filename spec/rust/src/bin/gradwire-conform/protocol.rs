//! Request and reply lines.

use gradwire::{Limits, Message, Refusal};
use std::io::{self, Write};

pub struct Request {
    pub message: Vec<u8>,
    pub base: Option<Vec<u8>>,
    pub state: Option<Vec<u8>>,
    pub limits: Limits,
}

impl Request {
    pub fn parse(line: &str) -> Result<Self, String> {
        let (mut message, mut base, mut state) = (None, None, None);
        let mut limits = Limits::default();
        for word in line.split_ascii_whitespace() {
            let (key, value) = word
                .split_once('=')
                .ok_or("a request is made of key=value words")?;
            let bytes = || from_hex(value).ok_or(format!("{key} is not hex"));
            match key {
                "message" => message = Some(bytes()?),
                "base" => base = Some(bytes()?),
                "state" => state = Some(bytes()?),
                _ => {
                    let limit =
                        limit_named(&mut limits, key).ok_or(format!("unknown key {key}"))?;
                    *limit = value.parse().map_err(|error| format!("{key}: {error}"))?;
                }
            }
        }
        Ok(Request {
            message: message.ok_or("a request needs message=")?,
            base,
            state,
            limits,
        })
    }
}

fn limit_named<'a>(limits: &'a mut Limits, name: &str) -> Option<&'a mut u64> {
    Some(match name {
        "max_bytes" => &mut limits.max_bytes,
        "max_record_bytes" => &mut limits.max_record_bytes,
        "max_tensors" => &mut limits.max_tensors,
        "max_rank" => &mut limits.max_rank,
        "max_layers" => &mut limits.max_layers,
        "max_factor_rank" => &mut limits.max_factor_rank,
        "max_name_bytes" => &mut limits.max_name_bytes,
        "max_metadata_bytes" => &mut limits.max_metadata_bytes,
        _ => return None,
    })
}

fn from_hex(text: &str) -> Option<Vec<u8>> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let byte = |pair: &[u8]| Some((digit(&pair[0])? << 4 | digit(pair.get(1)?)?) as u8);
    text.as_bytes().chunks(2).map(byte).collect()
}

fn write_hex(out: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    out.write_all(b"\"")?;
    for byte in bytes {
        out.write_all(
            &[byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)]),
        )?;
    }
    out.write_all(b"\"")
}

pub fn write_message(out: &mut impl Write, message: &Message) -> io::Result<()> {
    write!(
        out,
        r#"{{"structure": {}, "metadata": "#,
        message.structure as u8
    )?;
    match &message.metadata {
        Some(metadata) => write_hex(out, metadata)?,
        None => write!(out, "null")?,
    }
    write!(out, r#", "tensors": ["#)?;
    for (i, tensor) in message.tensors.iter().enumerate() {
        write!(out, r#"{}{{"name": "#, if i == 0 { "" } else { ", " })?;
        write_hex(out, tensor.name.as_bytes())?;
        let (dtype, shape) = (tensor.dtype.name(), &tensor.shape);
        write!(out, r#", "dtype": "{dtype}", "shape": {shape:?}, "data": "#)?;
        write_hex(out, &tensor.data)?;
        write!(out, "}}")?;
    }
    writeln!(out, "]}}")
}

pub fn write_refusal(out: &mut impl Write, refusal: Refusal) -> io::Result<()> {
    let (class, name) = (refusal.class().name(), refusal.name());
    writeln!(out, r#"{{"error": "{class}", "refusal": "{name}"}}"#)
}
