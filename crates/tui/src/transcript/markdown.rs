//! Markdown as it streams. Each source line is finished when it ends, so a frame's cost does not grow with the answer.

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use super::table::Table;
use crate::line::{ACCENT, BOLD, CODE, DIM, ITALIC, Line, PLAIN, STRIKE, Style, UNDERLINE, line};

/// At least this much of an unfinished line is shown, and at most twice as much.
const PREVIEW_BYTES: usize = 6000;

pub enum Piece {
    /// A row that fits the width.
    Row(Line),
    /// Left for the terminal to wrap, so that it can be copied whole. The first line of a block has its language.
    Code { text: String, language: Option<String> },
}

#[derive(Clone, Default)]
pub struct Markdown {
    unfinished: String,
    fence: Option<Fence>,
    table: Option<Table>,
    /// A line that is a table's head if a row of dashes follows.
    held: Option<String>,
}

#[derive(Clone)]
struct Fence {
    marker: String,
    indent: usize,
    language: Option<String>,
}

impl Markdown {
    pub fn push(&mut self, text: &str, width: usize, out: &mut Vec<Piece>) {
        for part in text.split_inclusive('\n') {
            self.unfinished.push_str(part);
            if part.ends_with('\n') {
                let source = std::mem::take(&mut self.unfinished);
                self.line(source.trim_end_matches(['\n', '\r']), width, out);
            }
        }
    }

    pub fn finish(mut self, width: usize, out: &mut Vec<Piece>) {
        if !self.unfinished.is_empty() {
            self.push("\n", width, out);
        }
        self.close_table(width, out);
    }

    /// What is not finished, as it would look if the text ended here.
    pub fn preview(&self, width: usize) -> Vec<Piece> {
        // The start moves in leaps, since each move wraps all the rows anew.
        let start = self.unfinished.len().saturating_sub(PREVIEW_BYTES) / PREVIEW_BYTES * PREVIEW_BYTES;
        let start = self.unfinished.ceil_char_boundary(start);
        let (fence, table, held) = (self.fence.clone(), self.table.clone(), self.held.clone());
        let mut out = Vec::new();
        Self { unfinished: self.unfinished[start..].into(), fence, table, held }.finish(width, &mut out);
        out
    }

    fn close_table(&mut self, width: usize, out: &mut Vec<Piece>) {
        out.extend(self.held.take().into_iter().flat_map(|held| block(&held, width)).map(Piece::Row));
        out.extend(self.table.take().into_iter().flat_map(|mut table| table.flush(width)).map(Piece::Row));
    }

    fn line(&mut self, source: &str, width: usize, out: &mut Vec<Piece>) {
        let text = source.trim_start_matches([' ', '\t']);
        let indent = source.len() - text.len();
        if let Some(fence) = &mut self.fence {
            let only_marker = text.trim_end().chars().all(|c| fence.marker.starts_with(c));
            if text.starts_with(&fence.marker) && only_marker && indent < fence.indent + 4 {
                self.fence = None;
                out.push(Piece::Row(Line::default()));
            } else {
                out.push(Piece::Code { text: source.into(), language: fence.language.take() });
            }
            return;
        }
        if let Some(table) = self.table.as_mut().filter(|_| text.contains('|')) {
            return out.extend(table.add(text, width).into_iter().map(Piece::Row));
        }
        if let Some(table) = self.held.as_ref().and_then(|head| Table::new(head, text)) {
            (self.table, self.held) = (Some(table), None);
            return;
        }
        self.close_table(width, out);
        let info = text.trim_start_matches(if text.starts_with('~') { '~' } else { '`' });
        if text.len() - info.len() >= 3 && !info.contains('`') {
            let language = info.trim().split([' ', ',', ':']).next().map(str::to_lowercase);
            self.fence = Some(Fence { marker: text[..text.len() - info.len()].into(), indent, language });
            out.push(Piece::Row(Line::default()));
        } else if text.contains('|') && text.len() < PREVIEW_BYTES {
            self.held = Some(source.into());
        } else {
            out.extend(block(source, width).into_iter().map(Piece::Row));
        }
    }
}

fn block(source: &str, width: usize) -> Vec<Line> {
    let (mut lead, mut rest) = (Line::default(), source.trim_end());
    while let Some(quoted) = rest.trim_start().strip_prefix('>') {
        lead.push("│ ", DIM);
        rest = quoted.strip_prefix(' ').unwrap_or(quoted);
    }
    let (bars, text) = (lead.text(), rest.trim_start());
    lead.push(&rest[..rest.len() - text.len()], PLAIN);
    let is_rule = |mark| text.chars().all(|c| c == mark || c == ' ') && text.matches(mark).count() >= 3;
    if ['-', '*', '_'].into_iter().any(is_rule) {
        return vec![line("─".repeat(width.min(40)), DIM)];
    }
    let (word, after) = text.split_once(' ').unwrap_or(("", text));
    let is_number = word.strip_suffix(['.', ')']).is_some_and(|number| number.parse::<u32>().is_ok());
    let (mark, text, style) = match word {
        "#" | "##" => (String::new(), after, BOLD | ACCENT),
        "###" | "####" | "#####" | "######" => (String::new(), after, BOLD),
        "-" | "*" | "+" => ("• ".into(), after, PLAIN),
        _ if is_number => (format!("{word} "), after, PLAIN),
        _ => (String::new(), text, PLAIN),
    };
    lead.push(&mark, DIM);
    let hang = format!("{bars:<0$}", lead.width());
    lead.hang_with(hang).join(inline(text.trim_start(), style)).wrap(width)
}

/// Neither a space nor punctuation, and in no real text.
const PAD: &str = "\u{fdd0}";

/// CommonMark sees no bold in `**注意：**这里`, since it expects a space beside punctuation.
fn pad_chinese_bold(text: &str) -> String {
    let is_mark = |c: char| "，。、；：！？（）【】「」『』《》“”".contains(c);
    let (mut parts, mut padded) = (text.split("**"), String::new());
    padded.extend(parts.next());
    for part in parts {
        match (padded.chars().next_back(), part.chars().next()) {
            (Some(before), Some(after)) if is_mark(before) && after.is_alphanumeric() => {
                padded.extend([PAD, "**", part])
            }
            (Some(before), Some(after)) if before.is_alphanumeric() && is_mark(after) => {
                padded.extend(["**", PAD, part])
            }
            _ => padded.extend(["**", part]),
        }
    }
    padded
}

pub fn inline(text: &str, base: Style) -> Line {
    // A word in front keeps the parser from seeing the start of a block.
    const GUARD: &str = "x ";
    let source = format!("{GUARD}{}", pad_chinese_bold(text));
    let (mut out, mut styles, mut links) = (Line::default(), vec![base], Vec::new());
    for (event, range) in Parser::new_ext(&source, Options::ENABLE_STRIKETHROUGH).into_offset_iter() {
        let style = styles.last().copied().unwrap_or(base);
        match event {
            Event::Text(text) => {
                let text = text.get(if range.start == 0 { GUARD.len() } else { 0 }..).unwrap_or_default();
                out.push(&text.replace(PAD, ""), style);
            }
            Event::InlineHtml(tag) if tag.starts_with("<br") => out.push(" ", style),
            Event::InlineHtml(text) | Event::Html(text) => out.push(&text.replace(PAD, ""), style),
            Event::Code(code) => out.push(&code.replace(PAD, ""), style | CODE),
            // One word between double underscores is a name, such as `__init__`.
            Event::Start(Tag::Strong) | Event::End(TagEnd::Strong)
                if source[range.clone()].starts_with("__") && !source[range.clone()].contains(' ') =>
            {
                out.push("__", style);
            }
            Event::Start(tag) => styles.push(match tag {
                Tag::Emphasis => style | ITALIC,
                Tag::Strong => style | BOLD,
                Tag::Strikethrough => style | STRIKE,
                Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => {
                    links.push(dest_url);
                    style | UNDERLINE
                }
                _ => style,
            }),
            Event::End(tag) => {
                styles.pop();
                if matches!(tag, TagEnd::Link | TagEnd::Image)
                    && let Some(url) = links.pop().filter(|url| !out.text().ends_with(&**url))
                {
                    out.push(&format!(" ({url})"), DIM);
                }
            }
            _ => {}
        }
    }
    out
}
