//! `.dockerignore`, by Docker's rules: patterns start at the context's top, and the last one that matches decides.

use std::path::Path;

use anyhow::Context;
use globset::{GlobBuilder, GlobMatcher};

#[derive(Default)]
pub struct Ignore {
    rules: Vec<Rule>,
}

struct Rule {
    glob: GlobMatcher,
    /// Whether the line starts with `!`.
    admits: bool,
    /// The pattern up to its first wildcard.
    stem: String,
}

impl Ignore {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let mut rules = Vec::new();
        for line in text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#')).map(str::trim) {
            let parts = line.strip_prefix('!').unwrap_or(line).trim().split('/');
            let pattern = parts.filter(|part| !matches!(*part, "" | ".")).collect::<Vec<_>>().join("/");
            if pattern.is_empty() {
                continue;
            }
            // Braces mean nothing to Docker.
            let glob =
                GlobBuilder::new(&pattern.replace('{', "\\{").replace('}', "\\}")).literal_separator(true).build();
            let glob = glob.with_context(|| format!("{line:?} in .dockerignore is not a pattern"))?.compile_matcher();
            let stem = pattern.split(['*', '?', '[', '\\']).next().unwrap_or_default().to_owned();
            rules.push(Rule { glob, admits: line.starts_with('!'), stem });
        }
        Ok(Self { rules })
    }

    pub fn excludes(&self, path: &Path) -> bool {
        let matches = |rule: &&Rule| path.ancestors().any(|path| path != Path::new("") && rule.glob.is_match(path));
        self.rules.iter().rfind(matches).is_some_and(|rule| !rule.admits)
    }

    /// Whether an excluded directory has to be searched all the same.
    pub fn may_admit_below(&self, dir: &Path) -> bool {
        let dir = format!("{}/", dir.display());
        self.rules.iter().any(|rule| rule.admits && (rule.stem.starts_with(&dir) || dir.starts_with(&rule.stem)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_mean_to_docker() {
        let text = "\u{feff}# comment\r\n/target/\r\n*.log\r\n **/*.key \r\n./docs\r\n!docs/keep.md\r\n{a,b}\r\n\r\n";
        let ignore = Ignore::parse(text).unwrap();
        for path in ["target", "target/debug/x", "a.log", "a.key", "deep/er/a.key", "docs/other.md", "{a,b}"] {
            assert!(ignore.excludes(Path::new(path)), "{path}");
        }
        for path in ["src/target", "src/a.log", "docs/keep.md", "# comment", "a"] {
            assert!(!ignore.excludes(Path::new(path)), "{path}");
        }
        assert!(ignore.may_admit_below(Path::new("docs")) && !ignore.may_admit_below(Path::new("target")));
    }
}
