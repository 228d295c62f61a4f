//! `qwen generate`: files that are derived from our own types.

use std::io::Write;
use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;

use crate::args::{Cli, Generated};

pub fn run(what: Generated) -> anyhow::Result<ExitCode> {
    let mut text = Vec::new();
    let mut complete = |shell| clap_complete::generate::<Shell, _>(shell, &mut Cli::command(), "qwen", &mut text);
    match what {
        Generated::Bash => complete(Shell::Bash),
        Generated::Zsh => complete(Shell::Zsh),
        Generated::Fish => complete(Shell::Fish),
        Generated::Powershell => complete(Shell::PowerShell),
        Generated::Man => clap_mangen::Man::new(Cli::command()).render(&mut text)?,
        Generated::Schema => writeln!(text, "{:#}", qwen_settings::Values::json_schema())?,
    }
    std::io::stdout().write_all(&text)?;
    Ok(ExitCode::SUCCESS)
}
