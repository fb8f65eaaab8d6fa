//! What runs inside a sandbox.

/// Runs as the sandbox's first process until it is told to stop.
pub fn main() -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("no driver is built in")
}
