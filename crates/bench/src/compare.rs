//! The table beside the peers.

use crate::job::{self, RESULT};
use crate::programs::Program;
use crate::{RUNS, interface, median, sandbox, show};

const CALLS: usize = 40;

const ROWS: [&str; 8] = [
    "Launch to first keystroke drawn; 10 servers, one more hung (ms)",
    "One-shot run, no server (ms)",
    "Launch to first request; 10 servers, 500 tools (ms)",
    "From one model request to the next, one MCP call between (ms)",
    "Peak resident memory of its own processes; 500 tools, 40 calls (MiB)",
    "`mcp add` (ms)",
    "First request, no server (KB)",
    "First request, 500 tools (KB)",
];

type Column = [Option<f64>; ROWS.len()];

pub fn print() {
    // Each program keeps its home, and its first round is not counted, so that it has its caches.
    let mut homes = Program::ALL.map(|program| (program, sandbox()));
    let rounds: Vec<_> =
        (0..=RUNS).map(|_| homes.each_mut().map(|(program, sandbox)| column(*program, sandbox))).collect();
    println!(
        "| | qwen-rs | Qwen Code | Codex | opencode | Floor | Ahead of the best peer |\n|---|--:|--:|--:|--:|--:|--:|"
    );
    for (row, name) in ROWS.iter().enumerate() {
        let figures: [_; 5] = std::array::from_fn(|program| {
            rounds[1..].iter().map(|round| round[program][row]).collect::<Option<Vec<_>>>().map(median)
        });
        let best_peer = figures[1..4].iter().flatten().copied().fold(f64::MAX, f64::min);
        let cells = figures.map(|figure| figure.map(show).unwrap_or_default()).join(" | ");
        println!("| {name} | {cells} | {:.1}x |", best_peer / figures[0].unwrap());
    }
    println!();
}

fn column(program: Program, sandbox: &mut qwen_testkit::Sandbox) -> Column {
    let servers = job::servers(sandbox, 10, 50);
    let mut run = |servers, calls| {
        let measured = job::measure((0..calls).map(|number| program.ping(number)).collect(), |url| {
            program.configure(sandbox, url, servers);
            program.one_shot(sandbox)
        });
        measured.having(calls, RESULT)
    };
    let none = Default::default();
    let (alone, busy) = (run(&none, 0), run(&servers, CALLS));
    let kilobytes =
        |measured: &job::Measured| (program != Program::Floor).then(|| measured.request_sizes[0] as f64 / 1000.0);
    [
        Some(interface::first_keystroke(program, sandbox, servers)),
        Some(alone.whole),
        Some(busy.to_first_request),
        Some(median(busy.gaps.clone())),
        Some(busy.peak_mib),
        program.mcp_add(sandbox).map(|command| job::time(command, "new")),
        kilobytes(&alone),
        kilobytes(&busy),
    ]
}
