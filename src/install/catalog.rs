//! The agents that can be installed, each pinned to a version that the tests run.

use anyhow::Context;

pub struct Entry {
    pub agent: &'static str,
    pub version: &'static str,
    /// The program's path in its package.
    pub program: &'static str,
    packages: &'static [Package],
}

/// The npm package for one kind of processor.
pub struct Package {
    arch: &'static str,
    pub name: &'static str,
    /// `dist.integrity` of the pinned version.
    pub integrity: &'static str,
}

pub const ALL: &[Entry] = &[Entry {
    agent: "claude-code",
    version: "2.1.358",
    program: "claude",
    packages: &[
        Package {
            arch: "x86_64",
            name: "@anthropic-ai/claude-code-linux-x64",
            integrity: "sha512-hJzq7K+oWwLZAe6VlpCAvk2WE3ZQKybzSveBE3a+9VD5ICQHkoc+J5wu1aiabJuTafMImHES9i9CQYI6LfF1KA==",
        },
        Package {
            arch: "aarch64",
            name: "@anthropic-ai/claude-code-linux-arm64",
            integrity: "sha512-Ygp6cwBQruDgABJMGuNqU9vzBke06TY2XnS6TWr+7LgQfiKSBwqrrTFmKCICdVQRZIw1+Z8OToxAMqvUq+caEg==",
        },
    ],
}];

pub fn entry(agent: &str) -> anyhow::Result<&'static Entry> {
    ALL.iter().find(|entry| entry.agent == agent).with_context(|| {
        format!("{agent:?} is not an agent to install; choose from: {}", super::agents().collect::<Vec<_>>().join(", "))
    })
}

impl Entry {
    pub fn package(&self) -> anyhow::Result<&'static Package> {
        let arch = std::env::consts::ARCH;
        let package = self.packages.iter().find(|package| package.arch == arch);
        package.with_context(|| format!("it has no package for {arch}; set `path` under [agents.{}]", self.agent))
    }
}
