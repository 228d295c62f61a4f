//! Markdown tables, with cells wrapped to fit.

use super::markdown::inline;
use crate::line::{BOLD, DIM, Line, PLAIN, Style, line};

/// A longer table takes its column widths from this many rows, and streams from there on.
const HELD_ROWS: usize = 60;
const GAP: &str = " │ ";

#[derive(Clone)]
pub struct Table {
    /// For each column, how many halves of a cell's spare room go before its text.
    aligns: Vec<usize>,
    rows: Vec<Vec<Line>>,
    widths: Option<Vec<usize>>,
}

impl Table {
    pub fn new(head: &str, dashes: &str) -> Option<Self> {
        let align = |cell: &String| {
            let is_dashes = cell.contains('-') && cell.trim_matches(':').chars().all(|c| c == '-');
            is_dashes.then(|| if cell.ends_with(':') { 2 - usize::from(cell.starts_with(':')) } else { 0 })
        };
        let aligns = cells(dashes).iter().map(align).collect::<Option<Vec<_>>>()?;
        let table = Self { aligns, rows: Vec::new(), widths: None };
        (table.aligns.len() == cells(head).len()).then(|| Self { rows: vec![table.row(head, BOLD)], ..table })
    }

    /// Cells beyond the last column join it, so that nothing is lost.
    fn row(&self, source: &str, style: Style) -> Vec<Line> {
        let mut cells = cells(source);
        cells.resize(cells.len().max(self.aligns.len()), String::new());
        let last = cells.split_off(self.aligns.len() - 1).join("|");
        cells.iter().chain([&last]).map(|cell| inline(cell, style)).collect()
    }

    /// Returns the rows that are finished by this.
    pub fn add(&mut self, source: &str, width: usize) -> Vec<Line> {
        self.rows.push(self.row(source, PLAIN));
        if self.widths.is_some() || self.rows.len() > HELD_ROWS { self.flush(width) } else { Vec::new() }
    }

    fn measure(&self, width: usize) -> Vec<usize> {
        let widest = |column: usize| self.rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
        let wanted: Vec<_> = (0..self.aligns.len()).map(widest).collect();
        let room = width.saturating_sub(3 * (wanted.len() - 1));
        let fits = |cap: &usize| wanted.iter().map(|wanted| wanted.min(cap)).sum::<usize>() <= room;
        let cap = (4..=room).rev().find(fits).unwrap_or(4);
        wanted.iter().map(|&wanted| wanted.clamp(2, cap)).collect()
    }

    pub fn flush(&mut self, width: usize) -> Vec<Line> {
        let mut at_head = self.widths.is_none();
        let widths = self.widths.take().unwrap_or_else(|| self.measure(width));
        let mut out = Vec::new();
        for row in self.rows.drain(..) {
            let cells: Vec<_> = row.into_iter().zip(&widths).map(|(cell, &width)| cell.wrap(width)).collect();
            for place in 0..cells.iter().map(Vec::len).max().unwrap_or(0) {
                let mut row = Line::default();
                for (column, cell) in cells.iter().enumerate() {
                    let text = cell.get(place).cloned().unwrap_or_default();
                    let before = widths[column].saturating_sub(text.width()) * self.aligns[column] / 2;
                    let text = line(" ".repeat(before), PLAIN).join(text);
                    row = if column + 1 < cells.len() {
                        row.join(text.pad(widths[column])).with(GAP, DIM)
                    } else {
                        row.join(text)
                    };
                }
                out.push(row);
            }
            if std::mem::take(&mut at_head) {
                out.push(line(widths.iter().map(|&width| "─".repeat(width)).collect::<Vec<_>>().join("─┼─"), DIM));
            }
        }
        self.widths = Some(widths);
        out
    }
}

fn cells(source: &str) -> Vec<String> {
    let source = source.trim().replace("\\|", "\0");
    let inner = source.strip_prefix('|').unwrap_or(&source);
    inner.strip_suffix('|').unwrap_or(inner).split('|').map(|cell| cell.trim().replace('\0', "|")).collect()
}
