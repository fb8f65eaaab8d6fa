//! The one binary: the gateway, its commands, and the runner inside each sandbox.

fn main() -> std::process::ExitCode {
    moorage::cli::main()
}
