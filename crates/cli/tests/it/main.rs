//! Tests that run the real binary and need nothing but Rust.
