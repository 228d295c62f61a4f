//! Standard input.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, ensure};
use qwen_core::Input;
use qwen_platform::text;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use crate::output::warn;

const MAX_PIPED_BYTES: u64 = 16 << 20;
/// Callers often leave our input open with nothing in it, so beside a prompt we wait only this long for it to start.
const FIRST_BYTE_PATIENCE: Duration = Duration::from_secs(3);

/// The prompt, with whatever is piped in front of it. Alone, piped text is the prompt.
pub async fn read_prompt(prompt: Option<String>) -> anyhow::Result<Input> {
    let prompt = prompt.filter(|prompt| !prompt.trim().is_empty());
    let mut piped = Vec::new();
    if !std::io::stdin().is_terminal() {
        let mut stdin = BufReader::new(tokio::io::stdin());
        if prompt.is_some() && tokio::time::timeout(FIRST_BYTE_PATIENCE, stdin.fill_buf()).await.is_err() {
            warn(
                "going on without stdin, which stayed empty for 3 s; add </dev/null to skip this wait, or save a slow command's output and use <FILE",
            );
        } else {
            stdin.take(MAX_PIPED_BYTES + 1).read_to_end(&mut piped).await.context("cannot read stdin")?;
        }
    }
    ensure!(
        piped.len() as u64 <= MAX_PIPED_BYTES,
        "stdin is larger than 16 MiB\nhint: save it to a file, which the model can search"
    );
    let piped = Some(text::decode(&piped).trim_end().to_owned()).filter(|piped| !piped.is_empty());
    match prompt {
        Some(text) => Ok(Input { preface: piped, ..text.into() }),
        None => piped.map(Input::from).context("there is no prompt\nhint: pass one with -p \"...\", or pipe it in; an option that takes a list, such as --allowed-tools, takes all the words after it"),
    }
}
