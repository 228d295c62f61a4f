//! `run_code`: serves a program's calls through the same path as the model's own.

use std::collections::VecDeque;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use indexmap::IndexMap;
use qwen_llm::ToolCall;

use super::call::{Product, Refusal};
use super::script::{self, Data, Step};
use super::{Caller, results};
use crate::turn::PARALLEL_CALLS;
use crate::{ToolStatus, ToolUse};

pub async fn run(caller: &Caller<'_>, program: &ToolUse) -> Result<Product, Refusal> {
    let code = program.arguments["code"].as_str().unwrap_or_default();
    let (mut steps, answers) =
        script::start(code.into()).map_err(|error| format!("The program cannot start: {error}."))?;
    let (mut waiting, mut running) = (VecDeque::new(), FuturesUnordered::new());
    // The model hears of each call that ran, also if the program then failed.
    let mut made = IndexMap::<String, usize>::new();
    let mut ended = None;
    let outcome = loop {
        if running.len() < PARALLEL_CALLS
            && let Some((id, name, arguments)) = waiting.pop_front()
        {
            running.push(async move { (id, inner_call(caller, program, id, name, arguments).await) });
            continue;
        }
        if let Some(outcome) = ended.take_if(|_| running.is_empty()) {
            break outcome;
        }
        tokio::select! {
            step = steps.recv(), if ended.is_none() => match step.unwrap_or_else(|| Step::Done(Err("the program crashed".into()))) {
                Step::Call { id, name, arguments } => waiting.push_back((id, name, arguments)),
                Step::Done(outcome) => {
                    waiting.clear();
                    ended = Some(outcome);
                }
            },
            Some((id, (label, answer))) = running.next() => {
                *made.entry(label).or_default() += 1;
                answers.send((id, answer)).ok();
            }
        }
    };
    let is_error = outcome.is_err();
    let mut text = outcome.unwrap_or_else(|error| error);
    if !made.is_empty() {
        let made: Vec<_> = made.iter().map(|(label, times)| format!("{label} ×{times}")).collect();
        text += &format!("\n[Calls: {}]", made.join(", "));
    }
    Ok(Product { is_error, ..text.into() })
}

/// Returns how to report the call, and what the program gets.
async fn inner_call(
    caller: &Caller<'_>,
    program: &ToolUse,
    id: u32,
    name: String,
    arguments: String,
) -> (String, Result<Data, String>) {
    let failed = format!("{name} failed");
    if !name.starts_with("mcp__") && name != "read_mcp_resource" {
        return (failed, Err(format!("{name} is not an MCP tool; use a full name such as mcp__server__tool")));
    }
    let call = ToolCall {
        id: format!("{}_{id}", program.id),
        name,
        arguments: serde_json::from_str(&arguments).unwrap_or_default(),
        problem: None,
    };
    let (outcome, is_json) = match caller.run(&call, Some(&program.id)).await {
        Ok(outcome) => outcome,
        Err(stop) => return (failed, Err(stop.to_string())),
    };
    caller.finish(&outcome).await;
    let (text, _) = results::split_text(outcome.parts);
    if outcome.status == ToolStatus::Done { (call.name, Ok(Data { text, is_json })) } else { (failed, Err(text)) }
}
