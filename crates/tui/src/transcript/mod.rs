//! The conversation as it is shown: rows that are finished and wait to be written, and those that still change.

pub mod calls;
mod highlight;
mod live;
mod markdown;
mod table;

use std::collections::VecDeque;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use qwen_core::{Event, Stop, ToolOutcome, llm};
use qwen_platform::text::{ends, printable};

use self::calls::{Running, duration};
use self::highlight::Highlighter;
use self::markdown::{Markdown, Piece};
use crate::line::{ACCENT, BOLD, DIM, Line, PLAIN, RED, YELLOW, line, lines, marked, wrap_all};

pub const TICK: Duration = Duration::from_millis(100);
const ROWS_PER_FRAME: usize = 400;
const KEPT_DETAILS: usize = 50;
const DETAIL_BYTES: usize = 200_000;

#[derive(Default)]
pub struct Transcript {
    pub width: usize,
    colours: bool,
    /// Rows to write. One that has code with it waits for the highlighter, and so do all after it.
    queue: VecDeque<(Line, Option<String>)>,
    /// How many rows at the front of the queue are known to wait for nothing.
    settled: usize,
    highlighter: Option<Highlighter>,
    answer: Option<Answer>,
    /// The text of the reply so far.
    streamed: String,
    thinking: Option<(Instant, String)>,
    calls: Vec<Running>,
    /// When the running turn began.
    pub turn: Option<Instant>,
    /// Since when the calls have waited for the user.
    held: Option<Instant>,
    activity: Activity,
    is_own_command: bool,
    pub last_answer: String,
    /// What was folded away, with its heading.
    pub details: VecDeque<(Line, Detail)>,
}

/// About [`DETAIL_BYTES`] at most.
#[derive(Clone)]
pub enum Detail {
    Text(String),
    Lines(Vec<Line>),
}

#[derive(Default)]
struct Answer {
    markdown: Markdown,
    layout: Layout,
}

/// Gives an answer its mark and indent, and turns each run of empty rows into one.
#[derive(Clone, Copy, Default)]
struct Layout {
    has_begun: bool,
    owes_gap: bool,
}

impl Layout {
    fn place(&mut self, piece: &Piece) -> Option<(bool, Line)> {
        if matches!(piece, Piece::Row(row) if row.is_empty()) {
            self.owes_gap = true;
            return None;
        }
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        Some((std::mem::take(&mut self.owes_gap) || is_first, line(if is_first { "● " } else { "  " }, PLAIN)))
    }
}

#[derive(Default)]
enum Activity {
    #[default]
    Working,
    Named(String),
    Writing(String, usize),
    Retrying(Instant),
}

pub fn banner() -> Line {
    line("qwen-rs", ACCENT | BOLD).with(concat!(" ", env!("CARGO_PKG_VERSION")), DIM)
}

impl Transcript {
    pub fn new(width: usize, colours: bool) -> Self {
        Self { width, colours, queue: [(banner(), None)].into(), ..Self::default() }
    }

    /// Adds rows as they are.
    pub fn write(&mut self, rows: impl IntoIterator<Item = Line>) {
        self.queue.extend(rows.into_iter().map(|row| (row, None)));
    }

    /// Adds a block after an empty row.
    pub fn block(&mut self, mark: Line, body: Vec<Line>) {
        self.write([Line::default()]);
        self.write(wrap_all(marked(mark, body), self.width));
        self.answer.iter_mut().for_each(|answer| answer.layout.owes_gap = true);
    }

    pub fn say(&mut self, text: &str) {
        // The second column of a report wraps under itself.
        let row = |text: &str| {
            let second = text.trim_start().split_once("  ").map_or(text, |(_, second)| second.trim_start());
            line(&text[..text.len() - second.len()], PLAIN).hang().with(second, PLAIN)
        };
        self.block(line("  ", PLAIN), text.lines().map(row).collect());
    }

    pub fn note(&mut self, text: &str) {
        self.block(line("· ", DIM), lines(text, DIM));
    }

    pub fn warn(&mut self, text: &str) {
        self.block(line("! ", YELLOW | BOLD), lines(text, PLAIN));
    }

    pub fn error(&mut self, text: &str) {
        let row = |text: &str| line(text, if text.starts_with("hint:") { PLAIN } else { RED });
        self.block(line("✗ ", RED), text.lines().map(row).collect());
    }

    pub fn user(&mut self, text: &str) {
        self.block(line("> ", ACCENT | BOLD), lines(&ends(text, 3000), BOLD));
    }

    /// Shows any event but a question.
    pub fn show(&mut self, event: Event) {
        let activity = std::mem::take(&mut self.activity);
        match event {
            Event::TurnStarted => self.turn = Some(Instant::now()),
            Event::User(text) => {
                self.is_own_command = text.starts_with('!');
                self.user(&text);
            }
            Event::Stream(llm::Event::Text(text)) => self.stream(&text),
            Event::Stream(llm::Event::Reasoning(text)) => {
                self.thinking.get_or_insert_with(|| (Instant::now(), String::new())).1.push_str(&text);
            }
            Event::Stream(llm::Event::CallStarted { name, .. }) => self.activity = Activity::Writing(name, 0),
            Event::Stream(llm::Event::CallArguments { delta, .. }) => {
                if let Activity::Writing(name, bytes) = activity {
                    self.activity = Activity::Writing(name, bytes + delta.len());
                }
            }
            Event::Stream(llm::Event::Retrying { delay, reason, .. }) => {
                let is_written = self.answer.take().is_some_and(|answer| answer.layout.has_begun);
                (self.streamed, self.thinking) = Default::default();
                self.warn(&if is_written {
                    format!("{reason}\nThe answer above is void, and starts over.")
                } else {
                    reason
                });
                self.activity = Activity::Retrying(Instant::now() + delay);
            }
            Event::Notice(text) | Event::Stream(llm::Event::Notice(text)) => self.warn(&text),
            Event::Reply(reply, _) => {
                let text = reply.message.text;
                match text.strip_prefix(&self.streamed) {
                    Some(rest) => self.stream(rest),
                    None if self.streamed.contains(text.trim()) => {}
                    None => {
                        self.end_answer();
                        self.stream(&text);
                    }
                }
                self.end_answer();
                if !text.trim().is_empty() {
                    self.last_answer = text;
                }
            }
            Event::ToolStarted(call) => self.calls.push(Running::new(call)),
            Event::ToolProgress { id, progress } => {
                self.running(&id).into_iter().for_each(|call| call.advance(progress.clone()))
            }
            Event::ToolFinished(outcome) => self.finish_call(&outcome),
            Event::Output(text) => self.say(&text),
            Event::Activity(text) => self.activity = Activity::Named(text),
            Event::Reset => *self = Self { turn: self.turn, ..Self::new(self.width, self.colours) },
            Event::TurnEnded(outcome) => {
                self.end_answer();
                self.turn = None;
                match outcome {
                    Ok(None) => {}
                    Ok(Some(value)) => self.say(&format!("{value:#}")),
                    Err(Stop::Interrupted) => self.note("Interrupted. Say what to do instead."),
                    Err(stop) => self.error(&stop.to_string()),
                }
            }
            Event::Ask(_) => {}
        }
    }

    /// The time that the user takes to answer does not count as a call's.
    pub fn hold(&mut self, is_asking: bool) {
        if is_asking {
            self.held.get_or_insert_with(Instant::now);
        } else if let Some(since) = self.held.take() {
            self.calls.iter_mut().for_each(|call| call.started += since.max(call.started).elapsed());
        }
    }

    pub fn is_animated(&self) -> bool {
        self.turn.is_some() && self.held.is_none()
    }

    fn running(&mut self, id: &str) -> Option<&mut Running> {
        self.calls.iter_mut().find(|running| running.call.id == id)
    }

    fn stream(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        self.end_thinking();
        self.streamed.push_str(text);
        let (mut answer, mut pieces) = (self.answer.take().unwrap_or_default(), Vec::new());
        answer.markdown.push(text, self.width.saturating_sub(2), &mut pieces);
        self.add(pieces, &mut answer.layout);
        self.answer = Some(answer);
    }

    fn add(&mut self, pieces: Vec<Piece>, layout: &mut Layout) {
        for piece in pieces {
            let Some((gap, lead)) = layout.place(&piece) else { continue };
            self.write(gap.then(Line::default));
            match piece {
                Piece::Row(row) => self.write([lead.join(row)]),
                Piece::Code { text, .. } if !self.colours => self.write([lead.with(text, PLAIN)]),
                Piece::Code { text, language } => {
                    let text = printable(&text).into_owned();
                    self.highlighter.get_or_insert_with(Highlighter::start).send(language, text.clone());
                    self.queue.push_back((lead, Some(text)));
                }
            }
        }
    }

    pub fn end_answer(&mut self) {
        self.end_thinking();
        self.streamed.clear();
        if let Some(Answer { markdown, mut layout }) = self.answer.take() {
            let mut pieces = Vec::new();
            markdown.finish(self.width.saturating_sub(2), &mut pieces);
            self.add(pieces, &mut layout);
        }
    }

    fn end_thinking(&mut self) {
        if let Some((started, text)) = self.thinking.take().filter(|(_, text)| !text.trim().is_empty()) {
            let heading = format!("Thought for {}", duration(started.elapsed().max(Duration::from_secs(1))));
            self.note(&format!("{heading} (Ctrl+O)"));
            self.keep(line(heading, PLAIN), Detail::Text(ends(text.trim(), DETAIL_BYTES).into()));
        }
    }

    fn keep(&mut self, heading: Line, detail: Detail) {
        self.details.truncate(KEPT_DETAILS - 1);
        self.details.push_front((heading, detail));
    }

    fn finish_call(&mut self, outcome: &ToolOutcome) {
        let call = &outcome.call;
        let Some(place) = self.calls.iter().position(|running| running.call.id == call.id) else { return };
        let mut running = self.calls.remove(place);
        if let Some(parent) = call.parent.as_ref().and_then(|parent| self.running(parent)) {
            return parent.add_inner(outcome);
        }
        running.call = call.clone();
        let (rows, detail) = running.finish(outcome, self.is_own_command, self.width);
        self.block(Line::default(), rows);
        self.keep(calls::heading(call), detail);
    }

    /// Ready while there are finished rows to write.
    pub fn poll(&mut self, context: &mut Context) -> Poll<()> {
        while let Some((row, code)) = self.queue.get_mut(self.settled).filter(|_| self.settled < ROWS_PER_FRAME) {
            if let (Some(text), Some(highlighter)) = (&code, &mut self.highlighter) {
                let Poll::Ready(coloured) = highlighter.poll(context) else { break };
                *row = std::mem::take(row).join(coloured.unwrap_or_else(|| line(text, PLAIN)));
                *code = None;
            }
            self.settled += 1;
        }
        if self.settled > 0 { Poll::Ready(()) } else { Poll::Pending }
    }

    /// The rows for this frame to write, or all of them with or without their colours.
    pub fn take_finished(&mut self, all: bool) -> Vec<Line> {
        let plain = self.queue.iter().take(ROWS_PER_FRAME).take_while(|(_, code)| code.is_none()).count();
        self.settled = 0;
        let rows = self.queue.drain(..if all { self.queue.len() } else { plain });
        rows.map(|(row, code)| row.with(code.unwrap_or_default(), PLAIN)).collect()
    }
}
