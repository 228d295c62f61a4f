//! The built-in tools: files, search, shell and web.
