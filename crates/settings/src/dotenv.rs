//! `.env` files in the dialect of Node's dotenv, which Qwen Code reads.
//!
//! The Rust crates for this substitute `$` and refuse spaces, which would change people's passwords.

use std::path::{Path, PathBuf};

use qwen_platform::file::{self, Visibility};

use crate::document::Text;
use crate::{Error, Paths};

pub type Variables = Vec<(String, String)>;

/// The nearest `.env` from the working folder upwards, short of the user's own.
pub fn of_project(paths: &Paths) -> Option<PathBuf> {
    let folders = paths.cwd.ancestors().take_while(|folder| *folder != paths.home);
    folders.flat_map(|folder| [folder.join(".qwen/.env"), folder.join(".env")]).find(|path| path.is_file())
}

pub fn of_user(paths: &Paths) -> [PathBuf; 2] {
    [paths.qwen.join(".env"), paths.home.join(".env")]
}

pub fn read(path: &Path) -> Result<Variables, Error> {
    // Python's virtual environments are often folders of this name.
    if !path.is_file() {
        return Ok(Variables::new());
    }
    Ok(parse(&Text::read(path)?.unwrap_or_default().content))
}

/// Sets a variable in the user's `.env`, which then only they can read.
pub fn store(paths: &Paths, name: &str, value: &str) -> Result<(), Error> {
    if value.contains(['\'', '\n', '\r']) {
        return Err(Error::refused("the key holds a quote or a line break", "paste it again, alone"));
    }
    let [path, _] = of_user(paths);
    let old = Text::read(&path)?.unwrap_or_default().content;
    let assignment = format!("{name}=");
    let kept: String =
        old.lines().filter(|line| !line.starts_with(&assignment)).flat_map(|line| [line, "\n"]).collect();
    let written = file::write_atomic(&path, format!("{kept}{assignment}'{value}'\n").as_bytes(), Visibility::Secret);
    written.map_err(|cause| Error::Write { path, cause })
}

/// Names that load code into every child or move our own files, which no project may set.
pub fn is_reserved(name: &str) -> bool {
    ["LD_", "DYLD_"].iter().any(|prefix| name.starts_with(prefix))
        || (name.starts_with("QWEN_CODE_") && name.ends_with("_PATH"))
        || ["QWEN_HOME", "QWEN_RUNTIME_DIR", "NODE_OPTIONS", "BASH_ENV"].contains(&name)
}

fn parse(text: &str) -> Variables {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut variables = Variables::new();
    let mut rest = text.as_str();
    while !rest.is_empty() {
        let (line, after_line) = rest.split_once('\n').unwrap_or((rest, ""));
        let start = std::mem::replace(&mut rest, after_line);
        let Some((name, value)) = line.split_once('=') else { continue };
        let value_onwards = &start[line.len() - value.trim_start().len()..];
        let name = name.trim().strip_prefix("export ").unwrap_or(name).trim();
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c)) {
            continue;
        }
        let value = match quoted(value_onwards) {
            Some((value, after)) => {
                rest = after;
                value
            }
            None => value.split('#').next().unwrap_or_default().trim().to_owned(),
        };
        variables.push((name.to_owned(), value));
    }
    // Within a file the last definition counts, and callers keep the first that they see.
    variables.reverse();
    variables
}

/// A quoted value, which may span lines, and the text after its last line.
fn quoted(text: &str) -> Option<(String, &str)> {
    let quote = text.chars().next().filter(|c| "\"'`".contains(*c))?;
    let body = &text[1..];
    let mut closers = body.match_indices(quote).map(|(place, _)| place);
    let ends_line = |place: usize| {
        matches!(body[place + 1..].trim_start_matches([' ', '\t']).chars().next(), None | Some('#' | '\n'))
    };
    let end =
        closers.find(|&place| ends_line(place) || !body[..place].ends_with('\\')).filter(|&place| ends_line(place))?;
    let value =
        if quote == '"' { body[..end].replace("\\n", "\n").replace("\\r", "\r") } else { body[..end].to_owned() };
    Some((value, body[end..].split_once('\n').map_or("", |(_, after)| after)))
}
