//! What errors in the config file say, for every setting.

use std::path::Path;

use toml::{Table, Value};

use super::Config;
use super::settings::{SETTINGS, Setting};

const KEY: &str = "sk-0123456789abcdefghijklmnopqrstuvwxyz";
/// What the examples refer to, and what each kind of table needs.
const BASE: &str = "images = { rust.name = 'rust', built.context = '.' }\n\
                    secrets.GITHUB_TOKEN = { value = '12345678', hosts = ['a.test'] }\n\
                    providers.own = { protocol = 'openai', base_url = 'http://a.test' }\n\
                    replica.listen = '0.0.0.0:8421'\n\
                    remotes.own.url = 'https://a.test'\n\
                    agents.own = { protocol = 'acp', command = ['x'] }";

fn parse(text: &str) -> Result<Config, String> {
    let env = |name: &str| (name.starts_with("MY_") || name == "GITHUB_TOKEN").then(|| "a-long-token".to_owned());
    Config::parse(text, Path::new("/c.toml"), &env).map_err(|error| error.to_string())
}

fn path_of(setting: &Setting, name: &str) -> Vec<String> {
    setting.parts().map(|part| part.replace('*', name)).collect()
}

fn merge(base: &mut Table, top: Table) {
    for (key, value) in top {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(top)) => merge(base, top),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

#[test]
fn every_example_is_right() {
    for setting in SETTINGS {
        let with_name = |name| {
            let mut file = BASE.parse().unwrap();
            merge(&mut file, setting.example(&path_of(setting, name)).parse().unwrap());
            parse(&file.to_string()).map(drop)
        };
        let results = ["own", "claude-code", "built", "GITHUB_TOKEN"].map(with_name);
        assert!(results.iter().any(Result::is_ok), "{}: {results:?}", setting.path);
    }
}

#[test]
fn every_setting_has_an_example() {
    let tables = SETTINGS.iter().filter(|it| it.is_table && it.path != "secrets.*").map(|it| path_of(it, "own"));
    for table in tables.chain([Vec::new()]) {
        let below = |name: &str| [&table[..], &[name.to_owned()]].concat();
        let error = parse(&format!("{} = 1", below("zzz").join("."))).unwrap_err();
        for name in error.lines().next().unwrap().split_once("there are: ").unwrap().1.split(", ") {
            let setting = Setting::at(&below(name));
            assert!(setting.is_some_and(|it| it.parts().count() > table.len()), "{:?} has none", below(name));
        }
    }
}

#[test]
fn any_value_of_the_wrong_kind_is_explained_without_rusts_words() {
    let values = [
        "-1",
        "0",
        "99999999999",
        "1e999",
        "1.5",
        "true",
        "'?'",
        "[1]",
        "[[]]",
        "['?']",
        "[{ a = 1 }]",
        "[{}]",
        "{}",
        "{ a = 1 }",
        "{ a = { input = '1' } }",
        "{ a = [1] }",
        "{ a = 1, b = 2 }",
        "2026-01-01",
    ];
    let words = [
        "u8",
        "u16",
        "u32",
        "u64",
        "i64",
        "f64",
        "struct",
        "enum",
        "variant",
        "sequence",
        "map",
        "nonzero",
        "field",
        "boolean",
        "Written",
        "toml_private",
        "element",
    ];
    for setting in SETTINGS {
        let key = path_of(setting, "own").join(".");
        let errors: Vec<_> = values.iter().filter_map(|value| parse(&format!("\n{key} = {value}")).err()).collect();
        assert!(errors.len() > 8, "{key}");
        for error in errors {
            let is_rusts = |word: &str| words.contains(&word);
            assert!(error.starts_with("/c.toml, line 2: ") && error.contains(&format!("2 | {key} = ")), "{error}");
            assert!(!error.split(|c: char| !c.is_alphanumeric()).any(is_rusts) && !error.contains("$__"), "{error}");
            let (start, example) = (setting.parts().next().unwrap(), error.split_once("For example:").unwrap().1);
            assert!(example.contains(start), "{error}");
        }
    }
}

#[test]
fn an_error_shows_the_line_at_fault_and_what_to_write() {
    assert_eq!(
        parse("[sessions]\r\nmax_running = \"8\" # more\r\n").unwrap_err(),
        "/c.toml, line 2: `max_running` must be a whole number from 1 to 65535, without quotes\n    \
         2 | max_running = \"8\"\nFor example:\n    [sessions]\n    max_running = 8"
    );
    for (text, parts) in [
        ("[profiles.p]\nmodle = 'opus'", ["did you mean `model`?", "2 | modle = 'opus'", "model = \"sonnet\""]),
        ("[sessions]\nlisten = 'a:1'", ["at the top of the file", "2 | listen", "listen = \"127"]),
        ("max_running = 3", ["under [sessions]", "1 | max_running = 3", "[sessions]\n"]),
        ("[profile.p]", ["did you mean `profiles`?", "1 | [profile.p]", "[profiles.NAME]"]),
        ("[[profiles]]\nname = 'p'", ["[profiles.NAME]", "1 | [[profiles]]", "agent = "]),
        ("[profiles.p]\nmodel = opus", ["not valid TOML", "2 | model = opus", "model = \"sonnet\""]),
        ("[profiles.p]\nmodel: opus", ["not valid TOML", "2 | model: opus", "model = \"sonnet\""]),
        (
            "[profiles.p]\nnames = [\n 'first-name',\n 2222222222,\n]",
            ["a list of names", "4 | 2222222222,", "names = ["],
        ),
        ("[profiles.p]\nmodel = 'x'\n\nimage = 'i'", ["add [images.i]", "4 | image = 'i'", "[profiles.p]\n"]),
        ("[profiles.p]\naliases = ['shell']", ["names both", "2 | aliases", "aliases = [\""]),
        ("[agents.codex]\nprovider = 'google'", ["the protocol `openai`", "2 | provider", "[agents.codex]"]),
        ("[remotes.r]\ntoken = '${MY_T}'", ["needs `url`", "1 | [remotes.r]", "url = \"https"]),
        ("listen =\u{a0}'a:1'", ["U+00A0", "1 | listen = 'a:1'", "127.0.0.1:8420"]),
        ("listen = “a:1”", ["U+201C", "1 | listen = “a:1”", "127.0.0.1:8420"]),
        ("listen = '8420'", ["a port", "1 | listen = '8420'", "127.0.0.1:8420"]),
    ] {
        let error = parse(text).unwrap_err();
        assert!(parts.iter().all(|part| error.contains(part)), "{text}\n{error}");
    }
}

#[test]
fn no_error_shows_a_key() {
    for line in [
        "api_key = KEY",
        "api_key: KEY",
        "api_key = \"KEY",
        "apikey = 'KEY'",
        "api_key = ['KEY']",
        "api_key = 'KEY x'",
        "headers = 'KEY'",
        "headers = [\n'KEY' 1",
        "KEY",
        "KEY==",
        "protocol = 'x' # KEY",
        "protocol = 'x' api_key = 'KEY'",
        "base_url = 'a.test/?key=KEY'",
        "[providers.b] api_key = 'KEY'",
        "[providers]\nb = { protocol = 1, api_key = 'KEY' }",
        "[providers]\nb = 'KEY'",
        "[remotes.r]\nurl = 'https://me:KEY@a.test'",
        "[profiles.p]\nmcp.a = 'server --token KEY'",
        "[profiles.p]\nsecrets = 'KEY'",
    ] {
        let error = parse(&format!("[providers.anthropic]\n{}", line.replace("KEY", KEY))).unwrap_err();
        assert!(!error.contains(&KEY[..12]), "{error}");
    }
}
