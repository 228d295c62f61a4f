//! Tests against real third-party programs, which `interop/run` installs.
mod llama;
