//! What depends on the operating system: files, processes, HTTP clients and text.
//!
//! Each module holds all the platform-specific code for its concern, so other crates need no `cfg`.

mod env;
pub mod file;
pub mod http;
pub mod process;
pub mod signal;
pub mod terminal;
pub mod text;

pub use env::Env;

/// Locks past a panic, since no lock of ours guards an invariant that one could break.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
