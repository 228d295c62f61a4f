//! MCP servers that misbehave on request.
