use anyhow::Result;
use clap_complete::Shell;
use serde_json::json;

use super::Printout;

/// Print a script that completes commands and options in a shell
#[derive(clap::Args)]
#[command(after_help = "Example: latentq completions bash > ~/.local/share/bash-completion/completions/latentq")]
pub struct Arguments {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(arguments: &Arguments, mut program: clap::Command) -> Result<Printout> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut program, "latentq", &mut script);
    let script = String::from_utf8(script)?;
    Printout::new(&json!({"script": script}), script)
}
