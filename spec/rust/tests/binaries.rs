//! The two programs, run as a user would run them.

use std::io::Write;
use std::process::{Command, Stdio};

const CONFORM: &str = env!("CARGO_BIN_EXE_gradwire-conform");
const ENCODE: &str = env!("CARGO_BIN_EXE_gradwire-encode");

/// The output, or `None` if the program failed.
fn run(program: &str, arguments: &[&str], input: &[u8]) -> Option<Vec<u8>> {
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    // A program that rejects its arguments exits without reading.
    let _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    output.status.success().then_some(output.stdout)
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn conform_reads_what_encode_writes() {
    let input = [255f32, 7.0].map(f32::to_le_bytes).concat();
    for (arguments, data) in [
        (&["raw", "1x2"][..], "00007f430000e040"),
        (&["affine", "1x2"], "00007f430000e040"),
        (&["topk", "1x2", "1"], "00007f4300000000"),
    ] {
        let message = hex(&run(ENCODE, arguments, &input).unwrap());
        let requests = format!("message={message}\nmax_rank=1 message={message}\nmessage=\n");
        let replies = String::from_utf8(run(CONFORM, &[], requests.as_bytes()).unwrap()).unwrap();
        let tensor =
            format!(r#"{{"name": "78", "dtype": "float32", "shape": [1, 2], "data": "{data}"}}"#);
        let expected = [
            &format!(r#"{{"structure": 2, "metadata": null, "tensors": [{tensor}]}}"#),
            r#"{"error": "limit", "refusal": "limit-rank"}"#,
            r#"{"error": "truncated", "refusal": "truncated"}"#,
        ];
        assert_eq!(replies.lines().collect::<Vec<_>>(), expected);
    }
}

#[test]
fn conform_compares_the_state() {
    // An empty list that follows the state named by the byte 7.
    let message = "8947574602017d11e717d98481f401000005078f67c5dea1288665020000030013";
    let requests =
        format!("state=07 message={message}\nstate=08 message={message}\nmessage={message}\n");
    let replies = String::from_utf8(run(CONFORM, &[], requests.as_bytes()).unwrap()).unwrap();
    let refused = r#"{"error": "mismatch", "refusal": "state"}"#;
    let decoded = r#"{"structure": 1, "metadata": null, "tensors": []}"#;
    assert_eq!(
        replies.lines().collect::<Vec<_>>(),
        [decoded, refused, refused]
    );
}

#[test]
fn misuse_fails() {
    assert_eq!(run(ENCODE, &["topk", "1"], &[0; 4]), None);
    assert_eq!(run(ENCODE, &["topk", "2", "1"], &[0; 4]), None);
    assert_eq!(run(CONFORM, &["--coder", "zstd="], b""), None);
    assert_eq!(run(CONFORM, &[], b"message=abc\n"), None);
    assert_eq!(run(CONFORM, &[], b"message= max_size=1\n"), None);
}
