//! An MCP host: connects to servers, supervises them and calls them.
