//! Roles, commands, files, keys, approvals and metrics.
