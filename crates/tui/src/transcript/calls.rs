//! How tool calls look, while they run and afterwards.

use std::sync::Arc;
use std::time::{Duration, Instant};

use qwen_core::builtin::{Display, FileChange, Todo, TodoStatus};
use qwen_core::llm::Part;
use qwen_core::{Progress, ToolKind, ToolOutcome, ToolStatus, ToolUse, mcp};
use qwen_platform::text::{count, ends, summary};
use similar::{ChangeTag, TextDiff};

use super::{DETAIL_BYTES, Detail};
use crate::line::{
    ACCENT, BOLD, CYAN, DIM, GREEN, Line, PLAIN, RED, STRIKE, Style, YELLOW, exact, line, lines, marked, wrap_all,
};

const LIVE_OUTPUT_BYTES: usize = 4000;
const LIVE_OUTPUT_ROWS: usize = 5;
const INNER_CALLS: usize = 8;
const RESULT_ROWS: usize = 4;
const DIFF_ROWS: usize = 40;
/// For the user's own commands, whose output is what they asked for.
const OWN_ROWS: usize = 500;

pub struct Running {
    pub call: Arc<ToolUse>,
    pub started: Instant,
    output: String,
    progress: Option<mcp::Progress>,
    /// The latest calls that this program has finished, and how many came before them.
    inner: Vec<Line>,
    earlier: usize,
}

impl Running {
    pub fn new(call: Arc<ToolUse>) -> Self {
        Self { call, started: Instant::now(), output: String::new(), progress: None, inner: Vec::new(), earlier: 0 }
    }

    pub fn advance(&mut self, progress: Progress) {
        match progress {
            Progress::Mcp(progress) => self.progress = Some(progress),
            Progress::Output(text) => {
                self.output.push_str(&text);
                self.output
                    .drain(..self.output.ceil_char_boundary(self.output.len().saturating_sub(LIVE_OUTPUT_BYTES)));
            }
        }
    }

    pub fn add_inner(&mut self, outcome: &ToolOutcome) {
        self.inner.push(line("  ", PLAIN).join(mark(outcome.status)).join(heading(&outcome.call)));
        self.earlier += self.inner.drain(..self.inner.len().saturating_sub(INNER_CALLS)).count();
    }

    fn top(&self, mark: Line, now: Instant, width: usize) -> Vec<Line> {
        let elapsed = now.saturating_duration_since(self.started);
        let time = if elapsed.as_secs() > 0 { format!("  {}", duration(elapsed)) } else { String::new() };
        let head = mark.join(heading(&self.call)).cut(width.saturating_sub(time.len())).with(time, DIM);
        let earlier = (self.earlier > 0).then(|| line(format!("  … {}", count(self.earlier, "earlier call")), DIM));
        [head].into_iter().chain(earlier).chain(self.inner.iter().map(|call| call.clone().cut(width))).collect()
    }

    pub fn view(&self, spinner: &str, held: Option<Instant>, width: usize) -> Vec<Line> {
        let indent = if self.call.parent.is_some() { "  " } else { "" };
        let mark = line(format!("{indent}{} ", held.map_or(spinner, |_| "?")), ACCENT);
        let mut rows = self.top(mark, held.unwrap_or_else(Instant::now), width);
        let mut body: Vec<_> =
            self.output.lines().rev().take(LIVE_OUTPUT_ROWS).map(|text| line(last_state(text), DIM)).collect();
        body.reverse();
        body.extend(self.progress.as_ref().map(bar));
        rows.extend(marked(line(format!("{indent}  └ "), DIM), body));
        rows
    }

    /// The rows that stay in the transcript, and what Ctrl+O shows.
    pub fn finish(self, outcome: &ToolOutcome, is_own: bool, width: usize) -> (Vec<Line>, Detail) {
        let (room, text) = (width.saturating_sub(4), text_of(&outcome.parts));
        let mut detail = Detail::Text(ends(&format!("{:#}\n\n{text}", self.call.arguments), DETAIL_BYTES).into());
        let body = match (&outcome.display, outcome.status, &self.call.kind) {
            (_, ToolStatus::Interrupted, _) => vec![line("Interrupted", DIM)],
            (Some(Display::FileChange(change)), ..) => {
                let diff = diff(change);
                let shown = diff.iter().take(DIFF_ROWS).map(|row| row.clone().cut(3 * room));
                let body = shown.chain(more(diff.len().saturating_sub(DIFF_ROWS))).collect();
                if diff.iter().map(Line::width).sum::<usize>() <= DETAIL_BYTES {
                    detail = Detail::Lines(diff);
                }
                body
            }
            (Some(Display::Todos(todos)), ..) => todos.iter().map(todo).collect(),
            (None, ToolStatus::Done, ToolKind::Read | ToolKind::Search) if text.contains('\n') => {
                vec![line(count(text.lines().count(), "line"), DIM)]
            }
            // The first lines of indented JSON are only brackets.
            (None, ToolStatus::Done, ToolKind::Mcp { .. })
                if !text.contains('\n') || (text.starts_with(['{', '[']) && text.ends_with(['}', ']'])) =>
            {
                flowed(&text, room)
            }
            (None, ..) if is_own => first_lines(text.lines(), OWN_ROWS, 20 * room, PLAIN),
            (None, status, _) => {
                let cells = if status == ToolStatus::Done { room } else { 3 * room };
                let style = if status == ToolStatus::Failed { PLAIN } else { DIM };
                first_lines(text.lines().filter(|text| !text.trim().is_empty()), RESULT_ROWS, cells, style)
            }
        };
        let mut rows = self.top(mark(outcome.status), Instant::now(), width);
        let lead = if outcome.display.is_some() { "    " } else { "  └ " };
        rows.extend(marked(line(lead, DIM), wrap_all(body, room)));
        (rows, detail)
    }
}

fn more(lines: usize) -> Option<Line> {
    (lines > 0).then(|| line(format!("… {} (Ctrl+O)", count(lines, "more line")), DIM))
}

fn first_lines<'a>(all: impl Iterator<Item = &'a str> + Clone, limit: usize, cells: usize, style: Style) -> Vec<Line> {
    let total = all.clone().count();
    let shown = if total <= limit + 1 { total } else { limit };
    let row = |text: &str| line(&text[..text.floor_char_boundary(4 * cells)], style).cut(cells);
    all.take(shown).map(last_state).map(row).chain(more(total - shown)).collect()
}

/// The start of `text` as one paragraph.
fn flowed(text: &str, room: usize) -> Vec<Line> {
    let start = line(summary(text, (RESULT_ROWS + 1) * room), DIM);
    let mut rows = if start.is_empty() { Vec::new() } else { start.wrap(room) };
    if rows.len() > RESULT_ROWS {
        rows.truncate(RESULT_ROWS - 1);
        rows.push(line(format!("… {} in all (Ctrl+O)", count(text.len(), "byte")), DIM));
    }
    rows
}

/// Progress meters rewrite their line after a carriage return.
fn last_state(text: &str) -> &str {
    text.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default()
}

pub fn text_of(parts: &[Part]) -> String {
    let text = |part: &Part| match part {
        Part::Text(text) => text.clone(),
        Part::Media { mime, base64 } => {
            format!("[{mime}, {}]", count(base64.trim_end_matches('=').len() * 3 / 4, "byte"))
        }
    };
    parts.iter().map(text).collect::<Vec<_>>().join("\n").trim_end().into()
}

fn mark(status: ToolStatus) -> Line {
    match status {
        ToolStatus::Done => line("✓ ", GREEN),
        ToolStatus::Failed => line("✗ ", RED),
        ToolStatus::Denied | ToolStatus::Interrupted => line("⊘ ", YELLOW),
    }
}

pub fn heading(call: &ToolUse) -> Line {
    let name = match (&call.kind, call.name.as_str()) {
        (ToolKind::Mcp { server, tool }, _) => {
            let argument = |(name, value): (&String, &serde_json::Value)| match value.as_str() {
                Some(text) => format!("  {name}: {}", summary(text, 200)),
                None => format!("  {name}: {}", summary(&value.to_string(), 200)),
            };
            let arguments: String = call.arguments.as_object().into_iter().flatten().take(10).map(argument).collect();
            return line(server, CYAN).with(" › ", DIM).with(tool, BOLD).with(arguments, DIM);
        }
        (_, "run_shell_command") => "Shell",
        (_, "read_file" | "read_mcp_resource") => "Read",
        (_, "write_file") => "Write",
        (_, "edit") => "Edit",
        (_, "list_directory") => "List",
        (_, "glob") => "Find",
        (_, "grep_search") => "Search",
        (_, "web_fetch") => "Fetch",
        (_, "todo_write") => "Plan",
        (_, "tool_search") => "Find tools",
        (_, "run_code") => "Program",
        (_, other) => other,
    };
    line(name, BOLD).with(format!(" {}", exact(&call.title)).trim_end(), PLAIN)
}

fn bar(progress: &mcp::Progress) -> Line {
    const CELLS: usize = 20;
    let meter = match progress.total.filter(|&total| total > 0.0) {
        Some(total) => {
            let share = (progress.done / total).clamp(0.0, 1.0);
            let full = (share * CELLS as f64) as usize;
            line("█".repeat(full), ACCENT)
                .with("░".repeat(CELLS - full), DIM)
                .with(format!(" {:.0}%", share * 100.0), PLAIN)
        }
        None => line(progress.done.to_string(), PLAIN),
    };
    meter.with(" ", PLAIN).with(summary(progress.message.as_deref().unwrap_or_default(), 200), DIM)
}

fn todo(todo: &Todo) -> Line {
    let (mark, style) = match todo.status {
        TodoStatus::Pending => ("[ ] ", PLAIN),
        TodoStatus::InProgress => ("[>] ", BOLD),
        TodoStatus::Completed => ("[x] ", DIM | STRIKE),
    };
    line(mark, DIM).hang().with(&todo.content, style)
}

pub fn diff(change: &FileChange) -> Vec<Line> {
    let before = change.before.as_deref().unwrap_or_default();
    let diff = TextDiff::configure().timeout(Duration::from_millis(200)).diff_lines(before, change.after.as_str());
    let digits = before.lines().count().max(change.after.lines().count()).to_string().len();
    let mut rows = Vec::new();
    for hunk in diff.grouped_ops(3) {
        rows.extend((!rows.is_empty()).then(|| line(format!("{:>digits$}", "⋮"), DIM)));
        for change in hunk.iter().flat_map(|operation| diff.iter_changes(operation)) {
            let (sign, style) = match change.tag() {
                ChangeTag::Delete => ("- ", RED),
                ChangeTag::Insert => ("+ ", GREEN),
                ChangeTag::Equal => ("  ", PLAIN),
            };
            let number = change.new_index().or(change.old_index()).unwrap_or(0) + 1;
            let lead = line(format!("{number:>digits$} "), DIM).with(sign, style).hang();
            let text = change.value();
            rows.push(lead.with(exact(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text)), style));
        }
    }
    if rows.is_empty() { lines("No line changes.", DIM) } else { rows }
}

pub fn duration(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds => format!("{}m {:02}s", seconds / 60, seconds % 60),
    }
}
