//! The one binary: the gateway, its commands, and the runner inside each sandbox.

fn main() -> anyhow::Result<std::process::ExitCode> {
    moorage::runner::main()
}
