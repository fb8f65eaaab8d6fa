//! Where the real programs are.

use std::env::var_os;
use std::path::PathBuf;

pub const MOORAGE: &str = env!("CARGO_BIN_EXE_moorage");

/// The directory in which `make test` keeps what it downloads.
pub fn cache() -> PathBuf {
    let home = || PathBuf::from(var_os("HOME").expect("HOME is not set")).join(".cache");
    var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty()).map_or_else(home, PathBuf::from).join("moorage-tests")
}

/// Claude Code's program.
pub fn claude() -> PathBuf {
    let version = moorage::install::pinned("claude-code").unwrap();
    let path = cache().join(format!("data/agents/claude-code/{version}/claude"));
    assert!(path.exists(), "Claude Code is not at {}; `make test` installs it", path.display());
    path
}
