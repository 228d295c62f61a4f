//! `qwen mcp`: servers from the shell, with no model.

pub mod edit;

use std::process::ExitCode;

use qwen_settings::Invocation;

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(flatten)]
    Edit(edit::Command),
    /// Show each server and whether it connects
    List,
}

pub fn run(command: Command, invocation: Invocation) -> anyhow::Result<ExitCode> {
    match command {
        Command::Edit(command) => edit::run(command, invocation),
        Command::List => crate::block_on(async {
            for server in crate::load_settings(invocation)?.servers() {
                crate::output::say(format_args!("{}: {}", server.name, server.target))?;
            }
            Ok(ExitCode::SUCCESS)
        }),
    }
}
