//! Validation against OpenAI's published specification, where a copy lies in `../shared/openai/`.

use std::collections::HashMap;
use std::io::Write;
use std::sync::{Arc, LazyLock, Mutex};

use jsonschema::Validator;
use serde_json::{Map, Value, json};

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../shared/openai/openapi.json");
const PREFIX: &str = "#/components/schemas/";

static SCHEMAS: LazyLock<Option<Value>> = LazyLock::new(|| {
    let Ok(text) = std::fs::read(FILE) else {
        // Unlike `eprintln!`, this is not captured.
        let _ = writeln!(std::io::stderr(), "skipped: checks against OpenAI's specification, which is not at {FILE}");
        return None;
    };
    Some(serde_json::from_slice::<Value>(&text).unwrap()["components"]["schemas"].take())
});

/// Fails the test unless `value` fits the specification's schema called `name`.
#[track_caller]
pub fn check(name: &str, value: &Value) {
    static COMPILED: LazyLock<Mutex<HashMap<String, Arc<Validator>>>> = LazyLock::new(Mutex::default);
    let Some(schemas) = &*SCHEMAS else { return };
    let validator = COMPILED.lock().unwrap().entry(name.into()).or_insert_with(|| compile(schemas, name)).clone();
    if !validator.is_valid(value) {
        let faults: Vec<_> = validator.iter_errors(value).map(|e| format!("{}: {e}", e.instance_path())).collect();
        panic!("not a valid {name}:\n{}\n{value:#}", faults.join("\n"));
    }
}

/// Checks an event of a Responses stream against the one schema that has its `type`.
#[track_caller]
pub fn check_response_event(event: &Value) {
    let Some(schemas) = &*SCHEMAS else { return };
    let kinds = schemas["ResponseStreamEvent"]["anyOf"].as_array().unwrap();
    let mut names = kinds.iter().filter_map(|kind| kind["$ref"].as_str()?.strip_prefix(PREFIX));
    let name = names.find(|name| schemas[name]["properties"]["type"]["enum"][0] == event["type"]);
    check(name.unwrap_or_else(|| panic!("the specification has no such event: {event}")), event);
}

fn compile(schemas: &Value, name: &str) -> Arc<Validator> {
    let mut reached = Map::new();
    let mut wanted = vec![name.to_owned()];
    while let Some(name) = wanted.pop() {
        if !reached.contains_key(&name) {
            let mut schema = schemas[&name].clone();
            modernise(&mut schema, &mut wanted);
            reached.insert(name, schema);
        }
    }
    let root = json!({"$ref": format!("{PREFIX}{name}"), "components": {"schemas": reached}});
    Arc::new(jsonschema::draft202012::new(&root).unwrap())
}

/// Rewrites what the file has kept from OpenAPI 3.0, and notes the schemas that it refers to.
fn modernise(schema: &mut Value, wanted: &mut Vec<String>) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| modernise(item, wanted)),
        Value::Object(fields) => {
            fields.retain(|key, value| {
                let old = key.starts_with("$recursive") || key == "exclusiveMinimum" && value.is_boolean();
                !old && !key.starts_with("x-")
            });
            wanted.extend(fields.get("$ref").and_then(|to| to.as_str()?.strip_prefix(PREFIX)).map(String::from));
            fields.values_mut().for_each(|field| modernise(field, wanted));
            if fields.remove("nullable") == Some(json!(true)) {
                *schema = json!({"anyOf": [schema.take(), {"type": "null"}]});
            }
        }
        _ => {}
    }
}
