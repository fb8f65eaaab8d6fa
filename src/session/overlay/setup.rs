//! A session's own setup: its files, then its packages, then its commands. It runs after any template has been saved.

use moorage_protocol::failure::Failure;

use super::{FileToWrite, initial_files};
use crate::config::{Overlay, Packages};
use crate::session::workspace_setup::{SetupStep, WorkspaceSetup};

impl WorkspaceSetup<'_> {
    /// Returns whether a command has run.
    pub(in crate::session) async fn set_up_overlay(&self, files: &[FileToWrite]) -> Result<bool, Failure> {
        let Some(overlay) = &self.session.spec.overlay else { return Ok(false) };
        let owner = self.sessions.services.keys.holder(&self.session.key_id).await?;
        for file in files {
            let written =
                async { initial_files::write(self.link, file, self.sessions.body_of(&owner, file).await?).await };
            written.await.map_err(|failure| Failure {
                message: format!("The file `{:.200}` cannot be written. {failure}", file.description.path),
                ..failure
            })?;
        }
        self.run_steps(steps(overlay)).await
    }
}

/// A session's commands may hold credentials, so events and errors have only their numbers.
fn steps(overlay: &Overlay) -> Vec<SetupStep> {
    let install = |title: &str, installer: String, names: &[String]| {
        let words: Vec<_> = names.iter().map(|name| quoted(name)).collect();
        (!names.is_empty())
            .then(|| SetupStep { title: title.into(), script: format!("{installer} {}", words.join(" ")) })
    };
    // With `--target`, pip needs no virtual environment, and works inside one too.
    let pip =
        format!("python3 -m pip install --disable-pip-version-check --no-input --target {}", Packages::PYTHON_DIR);
    let npm = format!("npm install --global --no-audit --no-fund --prefix {}", Packages::NPM_DIR);
    let packages =
        [install("pip install", pip, &overlay.packages.python), install("npm install", npm, &overlay.packages.npm)];
    let commands = overlay.setup_commands.iter().enumerate().map(|(index, step)| SetupStep {
        title: format!("setup_commands[{index}]"),
        script: step.cwd.as_ref().map(|cwd| format!("cd {}\n", quoted(cwd))).unwrap_or_default() + &step.command,
    });
    packages.into_iter().flatten().chain(commands).collect()
}

fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
