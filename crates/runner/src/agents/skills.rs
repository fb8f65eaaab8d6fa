//! Puts the profile's skills where the agent looks for them.
//!
//! The files are kept outside the home, so no checkpoint or fork has an old copy of them. The home has only a link for
//! each skill, beside any skills that the session has of its own.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use moorage_protocol::catalog::Driver;
use moorage_protocol::place;
use moorage_protocol::wire::Agent;

pub const SKILLS_DIR: &str = "/tmp/.moorage-skills";
const CLAUDE_DIR: &str = ".claude/skills";
/// The directory that the Agent Skills standard recommends.
const STANDARD_DIR: &str = ".agents/skills";

/// Replaces the files in [`SKILLS_DIR`] with the profile's.
pub fn unpack(agent: &Agent) -> io::Result<()> {
    let _ = fs::remove_dir_all(SKILLS_DIR);
    for file in &agent.files.skills {
        let path = Path::new(SKILLS_DIR).join(&file.path);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(&path, BASE64_STANDARD.decode(&file.base64).map_err(io::Error::other)?)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(if file.is_executable { 0o555 } else { 0o444 }))?;
    }
    Ok(())
}

/// Makes the missing links, and removes those of skills that the profile no longer has.
pub fn link(agent: &Agent) -> io::Result<()> {
    let searched: &[&str] = match agent.driver {
        Driver::ClaudeCode => &[CLAUDE_DIR],
        Driver::Codex | Driver::Gemini | Driver::Opencode => &[STANDARD_DIR],
        Driver::Acp => &[CLAUDE_DIR, STANDARD_DIR],
        Driver::Shell => &[],
    };
    for dir in [CLAUDE_DIR, STANDARD_DIR] {
        let names: Vec<_> = agent.files.skill_names().filter(|_| searched.contains(&dir)).collect();
        let dir = Path::new(place::HOME).join(dir);
        let located = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", dir.display()));
        set_links(&dir, &names).map_err(located)?;
    }
    Ok(())
}

/// The skills in the home's and the workspace's shared directories, whoever has put them there.
pub fn present() -> Vec<PathBuf> {
    let dirs =
        [place::HOME, place::WORKSPACE].map(|root| [CLAUDE_DIR, STANDARD_DIR].map(|it| Path::new(root).join(it)));
    let entries = dirs.as_flattened().iter().filter_map(|dir| fs::read_dir(dir).ok()).flatten().flatten();
    let mut skills = Vec::from_iter(entries.map(|entry| entry.path()));
    skills.sort();
    skills
}

fn set_links(dir: &Path, names: &[&str]) -> io::Result<()> {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let is_profiles = fs::read_link(entry.path()).is_ok_and(|target| target.starts_with(SKILLS_DIR));
        if is_profiles && !names.iter().any(|name| entry.file_name() == *name) {
            fs::remove_file(entry.path())?;
        }
    }
    for name in names.iter().filter(|name| dir.join(name).symlink_metadata().is_err()) {
        fs::create_dir_all(dir)?;
        symlink(Path::new(SKILLS_DIR).join(name), dir.join(name))?;
    }
    Ok(())
}
