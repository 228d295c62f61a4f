//! Settings layers, folder trust and server approval. It knows nothing of the running agent.

mod document;
mod dotenv;
mod edit;
mod error;
mod expand;
pub mod import;
mod layers;
mod model;
mod paths;
mod redact;
mod servers;
mod trust;
mod values;
mod watch;

pub use edit::{Scope, check_server};
pub use error::Error;
pub use layers::{Held, Invocation, Settings};
pub use model::{ModelChoice, ModelFlags};
pub use paths::Paths;
pub use servers::{Definition, STAND_IN_START, Source, json_spelling, stand_in};
pub use trust::{Approval, Trust};
pub use values::{Mode, Values};
pub use watch::Watcher;
