//! Why a request failed.

/// Each message names the cause and the next step, and holds no key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The conversation does not fit. `window` is the real one, if the server named it.
    #[error("{message}")]
    ContextOverflow { window: Option<u64>, message: String },
    #[error("{0}")]
    Auth(String),
    #[error("{0}")]
    Quota(String),
    #[error("{message}")]
    Api { status: Option<u16>, message: String },
    #[error("{0}")]
    Network(String),
    #[error("{0}")]
    Timeout(String),
    /// The address, key or headers cannot be used as they are set.
    #[error("{0}")]
    Config(String),
}
