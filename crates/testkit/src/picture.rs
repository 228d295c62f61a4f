//! A picture of a terminal's screen, for the docs and for looking at.

use std::path::Path;
use std::process::Command;

use crate::pty::Terminal;

const CELL: (usize, usize) = (9, 18);
const MARGIN: usize = 16;

/// The background, the text, and the colours from red to cyan.
pub type Theme = [&'static str; 8];
pub const DARK: Theme = ["#16181d", "#dcdfe4", "#f07178", "#98c379", "#e5c07b", "#61afef", "#c792ea", "#56b6c2"];
pub const LIGHT: Theme = ["#ffffff", "#24292f", "#cf222e", "#116329", "#9a6700", "#0969da", "#8250df", "#1b7c83"];

/// Saves the used rows of the screen as a PNG file. It needs `chromium`.
pub fn save(terminal: &Terminal, theme: Theme, path: &Path) {
    let (screen, rows) = (terminal.cells(), terminal.screen().lines().count());
    let columns = screen.size().1.get();
    let mut page = format!(
        "<meta charset=utf-8><body style=\"background:{};font:15px/18px 'DejaVu Sans Mono',monospace\">",
        theme[0]
    );
    for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
        let Some(cell) = screen.cell(row as u16, column).filter(|cell| cell.has_contents()) else { continue };
        let colour = match cell.fgcolor() {
            vt100::Color::Idx(index @ 1..=6) => theme[usize::from(index) + 1],
            _ => theme[1],
        };
        let looks = [
            (cell.bold(), "font-weight:bold;"),
            (cell.dim(), "opacity:.6;"),
            (cell.italic(), "font-style:italic;"),
            (cell.underline(), "text-decoration:underline;"),
        ];
        let looks: String = looks.iter().filter(|(is_on, _)| *is_on).map(|(_, look)| *look).collect();
        let (left, top) = (MARGIN + usize::from(column) * CELL.0, MARGIN + row * CELL.1);
        let text = cell.contents().replace('&', "&amp;").replace('<', "&lt;");
        page += &format!(
            "<span style=\"position:absolute;left:{left}px;top:{top}px;color:{colour};{looks}\">{text}</span>"
        );
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("screen.html"), page).unwrap();
    let mut chromium = Command::new("chromium");
    chromium.args(["--headless", "--no-sandbox", "--hide-scrollbars", "--force-device-scale-factor=2"]);
    chromium
        .args(["--disable-background-networking", "--user-data-dir=profile", "screen.html"])
        .current_dir(folder.path());
    chromium.arg(format!(
        "--window-size={},{}",
        usize::from(columns) * CELL.0 + 2 * MARGIN,
        rows * CELL.1 + 2 * MARGIN
    ));
    let output = chromium.arg(format!("--screenshot={}", path.display())).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
