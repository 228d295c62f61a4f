//! The `stats` of a `json` result.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use qwen_core::builtin::Display;
use qwen_core::{Event, Session, ToolStatus};
use qwen_llm::Usage;
use serde_json::{Map, Value, json};
use similar::{ChangeTag, TextDiff};

#[derive(Default)]
pub struct Stats {
    models: BTreeMap<String, Requests>,
    tools: BTreeMap<String, Calls>,
    running: HashMap<String, Instant>,
    lines_added: usize,
    lines_removed: usize,
    first_delta: Option<Instant>,
    /// From the first delta of each reply to its end.
    generating: Duration,
}

#[derive(Default)]
struct Requests {
    count: u64,
    errors: u64,
    time: Duration,
    usage: Usage,
}

#[derive(Default)]
struct Calls {
    count: u64,
    success: u64,
    denied: u64,
    time: Duration,
}

impl Stats {
    pub fn note(&mut self, event: &Event, session: &Session) {
        match event {
            Event::Stream(qwen_llm::Event::Retrying { .. }) => {
                self.models.entry(session.state().model.unwrap_or_default()).or_default().errors += 1;
                self.first_delta = None;
            }
            Event::Stream(_) => drop(self.first_delta.get_or_insert_with(Instant::now)),
            Event::Reply(reply, took) => {
                let requests = self.models.entry(session.state().model.unwrap_or_default()).or_default();
                requests.count += 1;
                requests.time += *took;
                requests.usage += reply.usage;
                self.generating += self.first_delta.take().map_or(Duration::ZERO, |first| first.elapsed().min(*took));
            }
            Event::ToolStarted(call) => drop(self.running.insert(call.id.clone(), Instant::now())),
            Event::ToolFinished(outcome) => {
                let calls = self.tools.entry(outcome.call.name.clone()).or_default();
                calls.count += 1;
                calls.success += u64::from(outcome.status == ToolStatus::Done);
                calls.denied += u64::from(outcome.status == ToolStatus::Denied);
                calls.time += self.running.remove(&outcome.call.id).map_or(Duration::ZERO, |started| started.elapsed());
                if let Some(Display::FileChange(change)) = &outcome.display {
                    let diff = TextDiff::configure()
                        .timeout(Duration::from_secs(1))
                        .diff_lines(change.before.as_deref().unwrap_or_default(), &change.after);
                    let count = |tag| diff.iter_all_changes().filter(|line| line.tag() == tag).count();
                    self.lines_added += count(ChangeTag::Insert);
                    self.lines_removed += count(ChangeTag::Delete);
                }
            }
            _ => {}
        }
    }

    pub fn to_json(&self) -> Value {
        let model = |(name, Requests { count, errors, time, usage }): (&String, &Requests)| {
            let mut fields = json!({
                "api": {"totalRequests": count + errors, "totalErrors": errors, "totalLatencyMs": time.as_millis()},
                "tokens": {"prompt": usage.input, "candidates": usage.output, "total": usage.input.saturating_add(usage.output), "cached": usage.cached},
            });
            fields["bySource"] = json!({"main": fields});
            (name.clone(), fields)
        };
        // Nobody can be asked in such a run.
        let decisions = |count: u64, denied: u64| json!({"accept": 0, "reject": denied, "modify": 0, "auto_accept": count - denied});
        let tool = |(name, &Calls { count, success, denied, time }): (&String, &Calls)| {
            let fields = json!({"count": count, "success": success, "fail": count - success, "durationMs": time.as_millis(), "decisions": decisions(count, denied)});
            (name.clone(), fields)
        };
        let calls = |field: fn(&Calls) -> u64| self.tools.values().map(field).sum::<u64>();
        let requests = |field: fn(&Requests) -> u64| self.models.values().map(field).sum::<u64>();
        let (count, success, generating) =
            (calls(|calls| calls.count), calls(|calls| calls.success), self.generating.as_millis() as u64);
        json!({
            "models": self.models.iter().map(model).collect::<Map<_, _>>(),
            "tools": {
                "totalCalls": count,
                "totalSuccess": success,
                "totalFail": count - success,
                "totalDurationMs": calls(|calls| calls.time.as_millis() as u64),
                "totalDecisions": decisions(count, calls(|calls| calls.denied)),
                "byName": self.tools.iter().map(tool).collect::<Map<_, _>>(),
            },
            "files": {"totalLinesAdded": self.lines_added, "totalLinesRemoved": self.lines_removed},
            "skills": {"totalCalls": 0, "totalSuccess": 0, "totalFail": 0, "byName": {}},
            "generation": {
                "timedRequests": requests(|requests| requests.count),
                "totalTtftMs": requests(|requests| requests.time.as_millis() as u64).saturating_sub(generating),
                "totalGenerationDurationMs": generating,
                "totalThroughputOutputTokens": requests(|requests| requests.usage.output),
            },
        })
    }
}
