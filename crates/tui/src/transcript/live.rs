//! The part of the conversation that still changes. Its cost does not grow with the conversation.

use std::time::{Duration, Instant};

use qwen_platform::text::{count, summary};

use super::calls::duration;
use super::markdown::Piece;
use super::{Activity, Answer, TICK, Transcript};
use crate::line::{ACCENT, DIM, ITALIC, Line, PLAIN, line};

const SPINNER: [&str; 10] = ["⠋", "⠙", "⠹", "⠸", "⠼", "⠴", "⠦", "⠧", "⠇", "⠏"];
const SHOWN_CALLS: usize = 8;

impl Transcript {
    fn spinner(&self) -> &'static str {
        SPINNER[self.turn.map_or(0, |turn| turn.elapsed().as_millis() / TICK.as_millis()) as usize % SPINNER.len()]
    }

    /// The last `height` rows of what still changes.
    pub fn live(&self, height: usize) -> Vec<Line> {
        // A line that waits for its colours must not blink out. A backlog is a moment away, and would only add height.
        let waiting = self.queue.iter().take(if self.queue.len() <= 3 { 3 } else { 0 });
        let mut rows: Vec<_> =
            waiting.map(|(row, code)| row.clone().with(code.as_deref().unwrap_or_default(), PLAIN)).collect();
        if let Some(Answer { markdown, layout }) = &self.answer {
            let mut layout = *layout;
            for piece in markdown.preview(self.width.saturating_sub(2)) {
                let Some((gap, lead)) = layout.place(&piece) else { continue };
                rows.extend(gap.then(Line::default));
                rows.push(match piece {
                    Piece::Row(row) => lead.join(row),
                    Piece::Code { text, .. } => lead.with(text, PLAIN),
                });
            }
        }
        for running in self.calls.iter().take(SHOWN_CALLS) {
            rows.extend(running.call.parent.is_none().then(Line::default));
            rows.extend(running.view(self.spinner(), self.held, self.width));
        }
        let more = self.calls.len().saturating_sub(SHOWN_CALLS);
        rows.extend((more > 0).then(|| line(format!("  … {}", count(more, "more call")), DIM)));
        rows.split_off(rows.len().saturating_sub(height))
    }

    /// What the agent is busy with.
    pub fn status(&self) -> Vec<Line> {
        let Some(turn) = self.turn else { return Vec::new() };
        let label = match &self.activity {
            Activity::Named(text) => text.clone(),
            Activity::Writing(name, bytes @ 1000..) => format!("Preparing {}, {} kB", summary(name, 30), bytes / 1000),
            Activity::Retrying(at) if *at > Instant::now() => {
                format!(
                    "Trying again in {}",
                    duration(at.saturating_duration_since(Instant::now()) + Duration::from_secs(1))
                )
            }
            _ if self.thinking.is_some() => "Thinking".into(),
            _ => "Working".into(),
        };
        let hint = format!(" ({} · Esc to interrupt)", duration(turn.elapsed()));
        let mut rows = vec![Line::default(), line(format!("{} {label}", self.spinner()), ACCENT).with(hint, DIM)];
        if let Some((_, text)) = &self.thinking {
            let last = text[text.ceil_char_boundary(text.len().saturating_sub(2000))..].trim_end().lines().next_back();
            rows.extend(line("  ", PLAIN).hang().with(last.unwrap_or_default(), DIM | ITALIC).wrap(self.width).pop());
        }
        rows
    }
}
