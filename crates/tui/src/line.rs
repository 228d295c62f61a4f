//! Styled text, measured in cells. Text gets into a [`Line`] only as printable text, so none can act on the terminal.

use std::ops::BitOr;

use qwen_platform::text::printable;
use unicode_segmentation::UnicodeSegmentation;
use unicode_width::UnicodeWidthStr;

/// Attributes, and a colour of the terminal's own palette, which suits its background.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Style {
    /// Bit `n` stands for the SGR code `n`, and bit 0 for an underline where there are no colours.
    attributes: u16,
    colour: u8,
}

pub const PLAIN: Style = colour(0);
pub const BOLD: Style = attribute(1);
pub const DIM: Style = attribute(2);
pub const ITALIC: Style = attribute(3);
pub const UNDERLINE: Style = attribute(4);
pub const STRIKE: Style = attribute(9);
pub const RED: Style = colour(31);
pub const GREEN: Style = colour(32);
pub const YELLOW: Style = colour(33);
pub const BLUE: Style = colour(34);
pub const MAGENTA: Style = colour(35);
pub const CYAN: Style = colour(36);
pub const ACCENT: Style = MAGENTA;
pub const CODE: Style = Style { attributes: 1, ..CYAN };

const fn attribute(code: u8) -> Style {
    Style { attributes: 1 << code, colour: 0 }
}

const fn colour(colour: u8) -> Style {
    Style { attributes: 0, colour }
}

impl BitOr for Style {
    type Output = Self;

    fn bitor(self, top: Self) -> Self {
        Self {
            attributes: self.attributes | top.attributes,
            colour: if top.colour == 0 { self.colour } else { top.colour },
        }
    }
}

pub const TAB: &str = "    ";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Line {
    spans: Vec<(String, Style)>,
    /// What starts each further row when the line is wrapped.
    hang: String,
}

pub fn line(text: impl AsRef<str>, style: Style) -> Line {
    Line::default().with(text, style)
}

/// A line for each line of `text`, which keeps its indentation when it is wrapped.
pub fn lines(text: &str, style: Style) -> Vec<Line> {
    let indented = |text: &str| {
        let (indent, rest) = text.split_at(text.len() - text.trim_start_matches([' ', '\t']).len());
        line(indent, PLAIN).hang().with(rest, style)
    };
    text.lines().map(indented).collect()
}

/// `body` with `mark` before its first line, and the others aligned under it.
pub fn marked(mark: Line, body: Vec<Line>) -> Vec<Line> {
    let indent = line(" ".repeat(mark.width()), PLAIN);
    let marks = std::iter::once(mark).chain(std::iter::repeat(indent));
    marks.zip(body).map(|(mark, line)| line.after(mark)).collect()
}

/// What stands before an item of a list, and the style of its label.
pub fn pointer(is_chosen: bool) -> (Line, Style) {
    let (mark, style) = if is_chosen { ("› ", ACCENT | BOLD) } else { ("  ", PLAIN) };
    (line(mark, style), style)
}

/// Text that is to be judged. Even its colour codes are shown, since a shell would read the `;` in one.
pub fn exact(text: &str) -> String {
    text.replace('\x1b', "␛")
}

pub fn wrap_all(lines: impl IntoIterator<Item = Line>, width: usize) -> Vec<Line> {
    lines.into_iter().flat_map(|line| line.wrap(width)).collect()
}

impl Line {
    pub fn with(mut self, text: impl AsRef<str>, style: Style) -> Self {
        self.push(text.as_ref(), style);
        self
    }

    pub fn push(&mut self, text: &str, style: Style) {
        let text = printable(text);
        if text.contains(['\t', '\n']) {
            self.push_clean(&text.replace('\t', TAB).replace('\n', " "), style);
        } else {
            self.push_clean(&text, style);
        }
    }

    fn push_clean(&mut self, text: &str, style: Style) {
        match self.spans.last_mut() {
            _ if text.is_empty() => {}
            Some((last, same)) if *same == style => last.push_str(text),
            _ => self.spans.push((text.into(), style)),
        }
    }

    pub fn join(mut self, other: Self) -> Self {
        self.spans.extend(other.spans);
        self
    }

    /// Puts `prefix` in front, and indents further rows by as much.
    pub fn after(self, prefix: Self) -> Self {
        Self { hang: " ".repeat(prefix.width()) + &self.hang, ..prefix.join(self) }
    }

    /// Further rows are indented to where the line ends now.
    pub fn hang(self) -> Self {
        let indent = " ".repeat(self.width());
        self.hang_with(indent)
    }

    pub fn hang_with(self, hang: String) -> Self {
        Self { hang, ..self }
    }

    pub fn styled(mut self, top: Style) -> Self {
        self.spans.iter_mut().for_each(|(_, style)| *style = *style | top);
        self
    }

    pub fn width(&self) -> usize {
        self.spans.iter().map(|(text, _)| text.width()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    pub fn text(&self) -> String {
        self.spans.iter().map(|(text, _)| text.as_str()).collect()
    }

    pub fn pad(self, width: usize) -> Self {
        let missing = width.saturating_sub(self.width());
        self.with(" ".repeat(missing), PLAIN)
    }

    fn cells(&self) -> impl Iterator<Item = (&str, Style)> {
        self.spans.iter().flat_map(|(text, style)| text.graphemes(true).map(|grapheme| (grapheme, *style)))
    }

    /// At most `width` cells, ending in `…` if there were more.
    pub fn cut(self, width: usize) -> Self {
        if self.width() <= width {
            return self;
        }
        let (mut short, mut used) = (Self::default(), 0);
        for (grapheme, style) in self.cells() {
            used += grapheme.width();
            if used >= width {
                short.push_clean("…", style);
                break;
            }
            short.push_clean(grapheme, style);
        }
        short
    }

    /// As [`Self::cut`], but a path or an address loses its middle, since its end tells it from others.
    pub fn shorten(self, width: usize) -> Self {
        let [(text, style)] = self.spans.as_slice() else { return self.cut(width) };
        if self.width() <= width || !text.trim_start_matches('/').contains('/') || text.contains(' ') {
            return self.cut(width);
        }
        let mut used = 0;
        let fitting = text.grapheme_indices(true).rev().take_while(|(_, grapheme)| {
            used += grapheme.width();
            used <= width * 2 / 3
        });
        let end = line(&text[fitting.last().map_or(text.len(), |(place, _)| place)..], *style);
        self.cut(width - end.width()).join(end)
    }

    /// Rows of at most `width` cells, broken between words or wide characters where that can be done.
    pub fn wrap(self, width: usize) -> Vec<Self> {
        if self.width() <= width {
            return vec![self];
        }
        let hang = if self.hang.width() * 3 > width * 2 { "  " } else { &self.hang };
        let cells: Vec<_> = self.cells().collect();
        let (mut rows, mut start) = (Vec::new(), 0);
        while start < cells.len() {
            let mut row = if start == 0 { Self::default() } else { line(hang, DIM) };
            let room = width.saturating_sub(row.width());
            let end = start + row_length(cells[start..].iter().map(|(grapheme, _)| *grapheme), room);
            let mut shown = &cells[start..end];
            if let [words @ .., (" ", _)] = shown {
                shown = words;
            }
            shown.iter().for_each(|(grapheme, style)| row.push_clean(grapheme, *style));
            rows.push(row);
            start = end;
        }
        rows
    }

    pub fn write(&self, out: &mut String, colours: bool) {
        for (text, style) in &self.spans {
            let style = if !colours && style.attributes & 1 != 0 { *style | UNDERLINE } else { *style };
            let attributes = (1..10).filter(|code| style.attributes & 1 << code != 0);
            let codes = attributes.chain(Some(style.colour).filter(|&colour| colours && colour != 0));
            match codes.map(|code| code.to_string()).collect::<Vec<_>>().join(";").as_str() {
                "" => out.push_str(text),
                codes => out.extend(["\x1b[", codes, "m", text, "\x1b[m"]),
            }
        }
    }
}

/// How many of these graphemes make the next row: at least one, and a space that ends it may overhang.
pub fn row_length<'a>(graphemes: impl Iterator<Item = &'a str>, room: usize) -> usize {
    let (mut used, mut count, mut good_end, mut after_wide) = (0, 0, None, false);
    for grapheme in graphemes {
        let cells = if grapheme == "\t" { TAB.len() } else { grapheme.width() };
        if (cells == 2 || after_wide) && !"，。、；：！？）】」』》”’".contains(grapheme) && used * 3 > room
        {
            good_end = Some(count);
        }
        used += cells;
        if used > room {
            return if grapheme == " " { count + 1 } else { good_end.unwrap_or(count).max(1) };
        }
        count += 1;
        after_wide = cells == 2;
        if grapheme == " " && used * 3 > room {
            good_end = Some(count);
        }
    }
    count
}

/// Rows for the live area, with the row and column of the caret if there is one.
#[derive(Default)]
pub struct View {
    pub rows: Vec<Line>,
    pub caret: Option<(usize, usize)>,
}

impl View {
    pub fn append(&mut self, other: Self) {
        self.caret = other.caret.map(|(row, column)| (row + self.rows.len(), column)).or(self.caret);
        self.rows.extend(other.rows);
    }

    /// Keeps at most `height` rows, with row `focus` among them.
    pub fn window(mut self, focus: usize, height: usize) -> Self {
        let first = (focus + 1).saturating_sub(height.div_ceil(2)).min(self.rows.len().saturating_sub(height));
        self.rows.drain(..first);
        self.rows.truncate(height);
        self.caret =
            self.caret.and_then(|(row, column)| Some((row.checked_sub(first).filter(|&row| row < height)?, column)));
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_break_between_words_and_never_inside_a_character() {
        for (text, expected) in [
            ("one two three four", vec!["one two", "three", "four"]),
            ("abcdefghijkl", vec!["abcdefgh", "ijkl"]),
            ("你好世界，再见", vec!["你好世", "界，再见"]),
            ("a👨‍👩‍👧bcdefg", vec!["a👨‍👩‍👧", "bcdefg"]),
        ] {
            let rows: Vec<_> = line(text, PLAIN).wrap(8).iter().map(Line::text).collect();
            assert_eq!(rows, expected);
        }
        assert_eq!(line("你好世界", PLAIN).cut(6).text(), "你好…");
    }
}
