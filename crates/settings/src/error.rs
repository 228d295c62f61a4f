use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", .path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write {}: {cause}", .path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error(
        "{origin}:{line}:{column}: {problem}\nhint: correct it at line {line}, column {column}; nothing was changed"
    )]
    Syntax { origin: String, line: usize, column: usize, problem: String },
    #[error("{origin}: {problem}")]
    Invalid { origin: String, problem: String },
    /// A request that cannot be met, and what to do instead.
    #[error("{problem}\nhint: {hint}")]
    Refused { problem: String, hint: String },
}

impl Error {
    pub(crate) fn refused(problem: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::Refused { problem: problem.into(), hint: hint.into() }
    }
}
