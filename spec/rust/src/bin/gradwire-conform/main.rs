//! Decodes one request a line from stdin, so that decoders can be compared. See the README.

mod agreement;
mod commands;
mod protocol;

use agreement::Settings;
use commands::Commands;
use gradwire::Decoder;
use protocol::Request;
use std::error::Error;
use std::io::{self, BufRead, BufWriter, Write};
use std::process::ExitCode;

const USAGE: &str = "usage: gradwire-conform [--coder NAME=COMMAND]...";

fn parse_arguments() -> Option<Commands> {
    let mut commands = Commands::default();
    let mut arguments = std::env::args_os().skip(1);
    while let Some(option) = arguments.next() {
        let value = arguments.next().filter(|_| option == "--coder")?;
        let (name, command) = value.to_str()?.split_once('=')?;
        commands.add(name, command)?;
    }
    Some(commands)
}

/// A bad request ends the run, since any reply could be taken for a verdict on its message. So
/// does a disagreement between the ways to decode.
fn serve(commands: &Commands) -> Result<(), Box<dyn Error>> {
    let mut out = BufWriter::new(io::stdout().lock());
    for line in io::stdin().lock().lines() {
        let request = Request::parse(&line?)?;
        // The limits of a request are for its message, so its base is read with the defaults.
        let decoder = Decoder {
            coders: Some(commands),
            ..Decoder::default()
        };
        let base = request.base.map(|base| decoder.decode(&base)).transpose();
        let base = base.map_err(|error| format!("base: {error}"))?;
        let decoder = Decoder {
            limits: request.limits,
            base: base.as_ref(),
            ..decoder
        };
        let settings = Settings {
            decoder,
            state: request.state.as_deref(),
        };
        let plain = settings.reader().decode(&request.message);
        agreement::check(settings, &request.message, &plain)?;
        commands.forget();
        match plain {
            Ok(message) => protocol::write_message(&mut out, &message)?,
            Err(error) => protocol::write_refusal(&mut out, error.refusal)?,
        }
        out.flush()?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let Some(commands) = parse_arguments() else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    if let Err(error) = serve(&commands) {
        eprintln!("gradwire-conform: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
