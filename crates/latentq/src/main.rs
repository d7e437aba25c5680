//! The command line: parse, call, print.

mod commands;
mod console;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{
    Printout, analyze, bench, completions, convert, doctor, eval, gate, inspect, logits, quantize, run, validate,
};
use crate::console::Console;

// Activations are large and short-lived, and the system's allocator would map and fault them in each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Quantizes hybrid language models to block-scaled 4 bits, and says what that cost.
#[derive(Parser)]
#[command(version, after_help = "Exit codes: 0 success, 1 a gate or validation failed, 2 could not run.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object and nothing else
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Inspect(inspect::Arguments),
    Quantize(Box<quantize::Arguments>),
    Analyze(analyze::Arguments),
    Validate(validate::Arguments),
    Eval(eval::Arguments),
    Gate(gate::Arguments),
    Logits(logits::Arguments),
    Convert(convert::Arguments),
    Run(Box<run::Arguments>),
    Bench(bench::Arguments),
    Doctor(doctor::Arguments),
    Completions(completions::Arguments),
}

fn execute(command: Command, console: &Console, is_json: bool) -> anyhow::Result<Printout> {
    match command {
        Command::Inspect(arguments) => inspect::run(&arguments, console),
        Command::Quantize(arguments) => quantize::run(&arguments, console),
        Command::Analyze(arguments) => analyze::run(&arguments, console),
        Command::Validate(arguments) => validate::run(&arguments, console),
        Command::Eval(arguments) => eval::run(&arguments, console),
        Command::Gate(arguments) => gate::run(&arguments, console),
        Command::Logits(arguments) => logits::run(&arguments, console),
        Command::Convert(arguments) => convert::run(&arguments, console),
        Command::Run(arguments) => run::run(&arguments, console, is_json),
        Command::Bench(arguments) => bench::run(&arguments, console),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Completions(arguments) => completions::run(&arguments, Arguments::command()),
    }
}

fn main() -> ExitCode {
    let (arguments, console) = (Arguments::parse(), Console::default());
    let result = execute(arguments.command, &console, arguments.json);
    console.finish(result.is_ok());
    let printed = result.and_then(|printout| {
        let text = if arguments.json { printout.json.to_string() } else { printout.text };
        match std::io::stdout().write_all(format!("{}\n", text.trim_end()).as_bytes()) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(printout.passed),
        }
    });
    match printed {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(error) => {
            console.say(&format!("error: {error:#}"));
            ExitCode::from(2)
        }
    }
}
