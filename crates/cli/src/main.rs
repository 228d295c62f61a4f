//! The `qwen` binary: reads the command line once, then hands over to one front end.

mod acp;
mod args;
mod generate;
mod headless;
mod launch;
mod lines;
mod mcp;
mod output;
mod trust;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use qwen_core::Stop;
use qwen_platform::Env;
use qwen_settings::{Invocation, Settings};
use serde_json::json;

use crate::args::{Cli, Command, InputFormat, OutputFormat};

fn main() -> ExitCode {
    let cli = match Cli::from_words(std::env::args_os().collect()) {
        Ok(cli) => cli,
        Err(error) => {
            error.print().ok();
            // Scripts written for Qwen Code expect 1 from a usage error.
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    let errors_as_json = cli.agent.output_format == OutputFormat::Json;
    run(cli).unwrap_or_else(|error| {
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        // The names and codes are Qwen Code's.
        let (kind, code) = match error.downcast_ref() {
            Some(Stop::RequestLimit(_)) => ("FatalTurnLimitedError", 53),
            Some(Stop::CallLimit(_) | Stop::TimeLimit(_)) => ("FatalBudgetExceededError", 55),
            _ => ("Error", 1),
        };
        if errors_as_json {
            let report = json!({"error": {"type": kind, "message": format!("{error:#}"), "code": code}});
            writeln!(io::stderr(), "{report:#}").ok();
        } else {
            output::tell("error", format_args!("{error:#}"));
        }
        ExitCode::from(code)
    })
}

fn run(cli: Cli) -> anyhow::Result<ExitCode> {
    let cwd = std::env::current_dir().context("the working folder is gone; change to one that exists")?;
    let invocation = cli.invocation(Env::of_process(), cwd);
    match cli.command {
        Some(Command::Mcp(command)) => mcp::run(command, invocation),
        Some(Command::Trust { revoke }) => trust::run(revoke, invocation),
        Some(Command::Generate { what }) => generate::run(what),
        None => block_on(async {
            let driven = cli.agent.input_format == InputFormat::StreamJson;
            let outcome = launch::run(cli.agent, invocation).await;
            if let Some(error) =
                outcome.as_ref().err().filter(|error| driven && !error.is::<Stop>() && !error.is::<io::Error>())
            {
                headless::refuse(format!("{error:#}")).await?;
            }
            outcome
        }),
    }
}

/// Loads the settings for a command that cannot ask, and says on stderr what it did not apply.
fn load_settings(invocation: Invocation) -> anyhow::Result<Settings> {
    let settings = Settings::load(invocation)?;
    settings.warnings.iter().chain(&settings.held_notice()).for_each(output::warn);
    Ok(settings)
}

/// Runs `work` on this thread, and leaves without waiting for blocked readers or for children.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
