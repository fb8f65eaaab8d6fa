//! What `/files/{path}` takes and gives, on the link and in the API alike.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::failure::Failure;

/// On a file's answer, `true` if its owner may run it.
pub const EXECUTABLE_HEADER: &str = "x-executable";

const MAX_PATH_BYTES: usize = 4000;

/// One name in a directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct FileEntry {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: FileKind,
    /// In bytes; 0 for what is not a file.
    pub size: u64,
    pub executable: bool,
    pub modified_at: i64,
    /// Where a symbolic link leads, if that is UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    /// A fifo, a socket or a device.
    #[serde(other)]
    Other,
}

/// The query of a `PUT`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams))]
#[cfg_attr(feature = "openapi", into_params(parameter_in = Query))]
pub struct Upload {
    /// Whether the file may be run. Unless given, a file that is replaced keeps its mode.
    pub executable: Option<bool>,
    /// Whether to make a directory, and ignore the body.
    pub directory: Option<bool>,
    /// `true` makes a symbolic link to the path in the body. `false` replaces a link that is there with the file.
    /// Unless given, the file that such a link leads to is replaced.
    pub symlink: Option<bool>,
}

/// A path below the workspace, without `.`, `..` or empty parts. The workspace itself is the empty one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FilePath(String);

impl FilePath {
    pub fn parse(text: &str) -> Result<Self, Failure> {
        let parts: Vec<_> = text.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        let fault = if text.starts_with('/') {
            "is relative to the workspace, so it cannot start with `/`"
        } else if parts.contains(&"..") {
            "cannot have `..` in it"
        } else if text.contains('\0') {
            "cannot have a NUL character in it"
        } else if text.len() > MAX_PATH_BYTES {
            "may have 4,000 bytes at most"
        } else {
            return Ok(Self(parts.join("/")));
        };
        Err(Failure::invalid("path", format!("A file's path {fault}.")))
    }

    /// Also takes the absolute path that the agent knows the file by.
    pub fn as_seen_inside(text: &str) -> Result<Self, Failure> {
        let below = text.strip_prefix(crate::place::WORKSPACE).filter(|rest| rest.is_empty() || rest.starts_with('/'));
        Self::parse(below.map_or(text, |rest| rest.trim_start_matches('/')))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Its last part.
    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// Fails unless `name` is exactly one part.
    pub fn join(&self, name: &str) -> Result<Self, Failure> {
        if name.contains('/') || matches!(name, "" | ".") {
            return Err(Failure::invalid("path", format!("{name:?} is not the name of a file.")));
        }
        Self::parse(&format!("./{}/{name}", self.0))
    }

    /// `/files/PATH`, escaped so that it is one word in a URL and in Markdown.
    pub fn route(&self) -> String {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-');
        format!("/files/{}", utf8_percent_encode(&self.0, ESCAPED)).trim_end_matches('/').to_owned()
    }
}

/// A directory that a fork copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tree {
    Home,
    Workspace,
}

impl Tree {
    /// Its place in the sandbox.
    pub fn path(self) -> &'static std::path::Path {
        std::path::Path::new(match self {
            Self::Home => crate::place::HOME,
            Self::Workspace => crate::place::WORKSPACE,
        })
    }
}

impl std::fmt::Display for Tree {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Home => "home",
            Self::Workspace => "workspace",
        })
    }
}
