//! Tests against real third-party programs, which `interop/run` installs.
mod clients;
mod conformance;
mod llama;
mod manual;
mod mcp_servers;
mod oauth;
mod programs;
#[cfg(unix)]
mod tui;
