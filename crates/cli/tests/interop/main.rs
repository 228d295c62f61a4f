//! Tests against real third-party programs, which `interop/run` installs.
mod conformance;
mod clients;
mod llama;
mod mcp_servers;
mod oauth;
mod programs;
