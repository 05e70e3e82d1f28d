//! Byte coders that run as child processes.

use gradwire::{ByteCoder, ByteCoders, ExpandError};
use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

/// A coder's name, a payload and the length that it should expand to.
type Call = (String, Vec<u8>, usize);

#[derive(Default)]
pub struct Commands {
    by_name: HashMap<String, (String, Vec<String>)>,
    /// A message is decoded several ways, and starting a process for each would be slow.
    answers: RefCell<HashMap<Call, Result<Vec<u8>, ExpandError>>>,
}

impl Commands {
    /// `None` if the command is empty.
    pub fn add(&mut self, name: &str, command: &str) -> Option<()> {
        let mut words = command
            .split(' ')
            .filter(|word| !word.is_empty())
            .map(String::from);
        self.by_name
            .insert(name.into(), (words.next()?, words.collect()));
        Some(())
    }

    /// Drops the answers kept so far.
    pub fn forget(&self) {
        self.answers.borrow_mut().clear();
    }

    fn run(&self, name: &str, payload: &[u8], output: &mut [u8]) -> Result<(), ExpandError> {
        let (program, arguments) = self.by_name.get(name).ok_or(ExpandError::Missing)?;
        let mut child = Command::new(program)
            .args(arguments)
            .arg(output.len().to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|error| {
                eprintln!("gradwire-conform: cannot run {program}: {error}");
                ExpandError::Missing
            })?;
        let mut stdin = child.stdin.take().expect("stdin is piped");
        let mut stdout = child.stdout.take().expect("stdout is piped");

        let exact = std::thread::scope(|scope| {
            // Writing and reading in turn would deadlock once both pipes were full.
            scope.spawn(move || stdin.write_all(payload));
            let exact = stdout.read_exact(output).is_ok() && matches!(stdout.read(&mut [0]), Ok(0));
            drop(stdout);
            if !exact {
                // This fails only if the child has already gone.
                let _ = child.kill();
            }
            exact
        });
        let succeeded = child.wait().is_ok_and(|status| status.success());
        (exact && succeeded)
            .then_some(())
            .ok_or(ExpandError::Payload)
    }
}

impl ByteCoders for Commands {
    fn expand(
        &self,
        coder: ByteCoder,
        payload: &[u8],
        output: &mut [u8],
    ) -> Result<(), ExpandError> {
        let name = match coder {
            ByteCoder::Zstd => "zstd",
            ByteCoder::Deflate => "deflate",
            // A plug-in's name never selects a coder that has an id.
            ByteCoder::Plugin("zstd" | "deflate") => return Err(ExpandError::Missing),
            ByteCoder::Plugin(name) => name,
        };
        let mut answers = self.answers.borrow_mut();
        let answer = answers
            .entry((name.into(), payload.into(), output.len()))
            .or_insert_with(|| self.run(name, payload, output).map(|()| output.to_vec()));
        output.copy_from_slice(answer.as_ref().map_err(|&error| error)?);
        Ok(())
    }
}
