//! The borders between crates, and between the modules of each.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::gateway::files_below;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// For each top-level module of a crate, the others that its code names.
fn imports(source: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let mut imports: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for file in files_below(source).into_iter().filter(|file| file.extension().is_some_and(|it| it == "rs")) {
        let path: Vec<&str> = file.strip_prefix(source).unwrap().iter().map(|part| part.to_str().unwrap()).collect();
        let depth = path.len() - usize::from(file.ends_with("mod.rs"));
        let text = std::fs::read_to_string(&file).unwrap();
        let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let code = text.lines().filter(|line| !line.trim().starts_with("//")).collect::<Vec<_>>().join("\n");
        let code = code.replace(&"super::".repeat(depth), "crate::");
        let named = imports.entry(path[0].trim_end_matches(".rs").to_owned()).or_default();
        for rest in code.split("crate::").skip(1) {
            let items =
                rest.strip_prefix('{').map_or(vec![rest], |list| list.split(';').next().unwrap().split(',').collect());
            named.extend(
                items.iter().map(|item| {
                    item.trim().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect::<String>()
                }),
            );
        }
    }
    imports.iter_mut().for_each(|(module, named)| named.retain(|name| name != module));
    imports
}

#[test]
fn no_modules_import_each_other_directly_or_round_a_circle() {
    for source in ["src", "crates/protocol/src", "crates/link/src", "crates/runner/src"] {
        let mut left = imports(&Path::new(ROOT).join(source));
        assert!(left.values().any(|named| named.iter().any(|name| left.contains_key(name))), "{source} has no imports");
        // Modules that import none of the others are taken away, until only circles and their users are left.
        while let Some((leaf, _)) = left.iter().find(|(_, named)| named.iter().all(|name| !left.contains_key(name))) {
            left.remove(&leaf.clone());
        }
        assert!(left.is_empty(), "there is a circle in {source} among {left:#?}");
    }
}

#[test]
fn routing_and_the_state_machine_have_no_io() {
    for directory in ["src/routing", "src/session/machine"] {
        for file in files_below(&Path::new(ROOT).join(directory)) {
            let code = std::fs::read_to_string(&file).unwrap();
            assert!(
                ![".await;", ".await?", "Store,", "Store}", "std::fs", "spawn("].iter().any(|word| code.contains(word)),
                "{file:?} does I/O"
            );
        }
    }
}

#[test]
fn code_that_runs_in_a_sandbox_depends_on_no_database_engine_or_gateway() {
    let lock: toml::Table = std::fs::read_to_string(Path::new(ROOT).join("Cargo.lock")).unwrap().parse().unwrap();
    let packages = lock["package"].as_array().unwrap();
    let mut reached = BTreeSet::new();
    let mut waiting = vec!["moorage-runner"];
    while let Some(name) = waiting.pop() {
        if reached.insert(name) {
            let versions = packages.iter().filter(|package| package["name"].as_str() == Some(name));
            let dependencies = versions.filter_map(|package| package.get("dependencies")?.as_array()).flatten();
            waiting.extend(dependencies.filter_map(|dependency| dependency.as_str()?.split(' ').next()));
        }
    }
    assert!(reached.contains("moorage-protocol"));
    for forbidden in ["moorage", "sqlx", "bollard", "kube"] {
        assert!(!reached.contains(forbidden), "the runner depends on {forbidden}");
    }
}

#[test]
fn the_first_build_stays_small() {
    let mut tree = std::process::Command::new(env!("CARGO"));
    tree.args(["tree", "--frozen", "--package", "moorage", "--edges", "normal,build", "--prefix", "none"]);
    let output = tree.current_dir(ROOT).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let listing = String::from_utf8(output.stdout).unwrap();
    let packages: BTreeSet<_> = listing.lines().map(|line| line.trim_end_matches(" (*)")).collect();
    assert!(packages.len() <= 340, "{} packages make the first build too slow", packages.len());
}
