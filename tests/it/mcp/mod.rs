//! MCP servers and the network policy.
