//! Encodes float32 values from stdin as a mapping with one tensor, "x".

use gradwire::{top_k, Affine, Dtype, Encoder, Structure};
use std::error::Error;
use std::io::{self, Read, Write};
use std::process::ExitCode;

const USAGE: &str = "usage: gradwire-encode raw SHAPE | affine SHAPE | topk SHAPE K
SHAPE is like 30x40. Reads little-endian float32 from stdin and writes a message to stdout.";

enum Mode {
    Raw,
    Affine,
    TopK(usize),
}

fn parse_arguments() -> Option<(Mode, Vec<u64>)> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let arguments: Vec<&str> = arguments
        .iter()
        .map(|a| a.to_str())
        .collect::<Option<_>>()?;
    let (mode, shape) = match arguments[..] {
        ["raw", shape] => (Mode::Raw, shape),
        ["affine", shape] => (Mode::Affine, shape),
        ["topk", shape, k] => (Mode::TopK(k.parse().ok()?), shape),
        _ => return None,
    };
    if shape.is_empty() {
        return Some((mode, Vec::new()));
    }
    Some((
        mode,
        shape
            .split('x')
            .map(|d| d.parse().ok())
            .collect::<Option<_>>()?,
    ))
}

fn encode(mode: Mode, shape: &[u64]) -> Result<(), Box<dyn Error>> {
    let mut data = Vec::new();
    io::stdin().read_to_end(&mut data)?;
    // A sparse tensor would otherwise accept input that is shorter than its shape.
    let needed = shape
        .iter()
        .fold(4u64, |bytes, &dimension| bytes.saturating_mul(dimension));
    if data.len() as u64 != needed {
        return Err(format!(
            "the shape needs {needed} bytes, but stdin has {}",
            data.len()
        )
        .into());
    }
    let values: Vec<f32> = data
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(f32::from_le_bytes)
        .collect();

    let mut encoder = Encoder::new(Structure::Mapping);
    match mode {
        Mode::Raw => encoder.raw("x", Dtype::Float32, shape, &data)?,
        Mode::Affine => encoder.affine("x", shape, &values, Affine::default())?,
        Mode::TopK(k) => {
            let (indices, kept) = top_k(&values, k)?;
            encoder.sparse("x", shape, &indices, &kept, Affine::default())?;
        }
    }
    let mut stdout = io::stdout();
    stdout.write_all(&encoder.finish()?)?;
    Ok(stdout.flush()?)
}

fn main() -> ExitCode {
    let Some((mode, shape)) = parse_arguments() else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    if let Err(error) = encode(mode, &shape) {
        eprintln!("gradwire-encode: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
