//! One measured run of one program.

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Instant;

use qwen_testkit::mcp::Mock;
use qwen_testkit::{Output, Sandbox};
use serde_json::{Map, Value, json};

use crate::model::{self, ANSWER, Turn};
use crate::ms;

pub const RESULT: &str = "tool-result";

/// Times are in milliseconds.
pub struct Measured {
    pub whole: f64,
    pub to_first_request: f64,
    pub first_request_at: Instant,
    /// From each model request to the next.
    pub gaps: Vec<f64>,
    /// From the last reply to the exit.
    pub to_exit: f64,
    pub peak_mib: f64,
    pub request_sizes: Vec<usize>,
    pub last_request: String,
}

/// A server whose `ping` gives [`RESULT`].
pub fn server(count: usize) -> Mock {
    tools(count).into_iter().fold(Mock::new().on("tools/call ping", json!({"text": RESULT})), Mock::define)
}

/// `ping` and more definitions, of about 750 bytes each.
pub fn tools(count: usize) -> Vec<Value> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    let syllables =
        ["ba", "den", "ro", "mi", "tal", "sec", "vo", "lin", "ka", "pur", "e", "ion", "ste", "gra", "fol", "um"];
    let mut words = |count: usize| {
        let words =
            (0..count).map(|_| (0..random.usize(2..4)).map(|_| syllables[random.usize(..16)]).collect::<String>());
        words.collect::<Vec<_>>().join(" ")
    };
    let define = |number| {
        let name = if number == 0 { "ping".into() } else { format!("{}_{number}", words(2).replace(' ', "_")) };
        let property = |key| (key, json!({"type": "string", "description": words(7)}));
        let properties: Value = ["id", "query", "format", "cursor"].map(property).into_iter().collect();
        let schema = json!({"type": "object", "properties": properties});
        json!({"name": name, "description": words(36), "inputSchema": schema, "annotations": {"readOnlyHint": true}})
    };
    (0..count).map(define).collect()
}

/// Entries for `count` stdio servers, named `s0` and so on.
pub fn servers(sandbox: &Sandbox, count: usize, tools: usize) -> Map<String, Value> {
    let mock = server(tools);
    (0..count).map(|number| (format!("s{number}"), mock.stdio(sandbox).entry())).collect()
}

/// Runs the command that `set_up` makes for the model's URL, to its end.
pub fn measure(turns: Vec<Turn>, set_up: impl FnOnce(&str) -> Command) -> Measured {
    let (pid, peak) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicU64::new(0)));
    let calls = turns.iter().filter(|turn| matches!(turn, Turn::Call { .. })).count();
    // Reading /proc takes time, so it is left out of the run that is timed whole.
    let note_peak = {
        let (pid, peak) = (pid.clone(), peak.clone());
        move || peak.store(if calls > 0 { peak_kib(pid.load(Ordering::SeqCst)) } else { 0 }, Ordering::SeqCst)
    };
    let (url, seen) = model::serve(turns, note_peak);
    let mut command = set_up(&url);
    let started = Instant::now();
    let child = command.spawn().unwrap();
    pid.store(child.id(), Ordering::SeqCst);
    let output = Output::of(child);
    let ended = Instant::now();
    output.ok().prints(ANSWER);
    let seen = std::mem::take(&mut *seen.lock().unwrap());
    assert_eq!(seen.arrivals.len(), calls + 1, "{command:?}");
    Measured {
        whole: ms(ended - started),
        to_first_request: ms(seen.arrivals[0] - started),
        first_request_at: seen.arrivals[0],
        gaps: seen.arrivals.windows(2).map(|pair| ms(pair[1] - pair[0])).collect(),
        to_exit: ms(ended - seen.answered.unwrap()),
        peak_mib: peak.load(Ordering::SeqCst) as f64 / 1024.0,
        request_sizes: seen.sizes,
        last_request: seen.last_body,
    }
}

impl Measured {
    #[track_caller]
    pub fn having(self, times: usize, text: &str) -> Self {
        let start = self.last_request.floor_char_boundary(self.last_request.len().saturating_sub(2000));
        assert!(self.last_request.matches(text).count() >= times, "no {text} in ...{}", &self.last_request[start..]);
        self
    }
}

/// The time of a command that must succeed and print `text`.
pub fn time(mut command: Command, text: &str) -> f64 {
    let started = Instant::now();
    let output = Output::of(command.spawn().unwrap());
    let took = ms(started.elapsed());
    output.ok().prints(text);
    took
}

/// The peak resident memory of a process and all below it, less the MCP servers.
pub fn peak_kib(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    if status.starts_with("Name:\tmock-mcp") {
        return 0;
    }
    let own = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok())
        .unwrap_or(0);
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    own + children.split_whitespace().map(|child| peak_kib(child.parse().unwrap())).sum::<u64>()
}
