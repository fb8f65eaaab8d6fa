//! Images and files, on their way to the model.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::Gateway;

// Two by two grey pixels.
const PNG: &str = "iVBORw0KGgoAAAANSUhEUgAAAAIAAAACCAAAAABX3VL4AAAADklEQVR4nGNsYGBiYAAAApIAhPd8o1gAAAAASUVORK5CYII=";
const JPEG: &str = "/9j/4AAQSkZJRgABAQAAAQABAAD/2wBDAAgGBgcGBQgHBwcJCQgKDBQNDAsLDBkSEw8UHRofHh0aHBwgJC4nICIsIxwcKDcp\
    LDAxNDQ0Hyc5PTgyPC4zNDL/wAALCAACAAIBAREA/8QAFAABAAAAAAAAAAAAAAAAAAAAAP/EABQQAQAAAAAAAAAAAAAAAAAA\
    AAD/2gAIAQEAAD8AP//Z";
const GIF: &str = "R0lGODdhAgACAIEAAICAgAAAAAAAAAAAACwAAAAAAgACAAAIBgABCAQQEAA7";
const WEBP: &str = "UklGRiQAAABXRUJQVlA4IBgAAABQAQCdASoCAAIAAUAmJaQABHQAAORAAAA=";

#[tokio::test]
async fn images_reach_the_model_with_their_true_type_and_the_session_goes_on() {
    let gateway = Gateway::start().await;
    let image = |data| json!({"type": "image_url", "image_url": {"url": format!("DATA:image/jpg;base64,{data}")}});
    let mut content = [PNG, JPEG, GIF, WEBP].map(image).to_vec();
    content.push(json!({"type": "text", "text": "What are these?"}));
    let mut chat = gateway.conversation("claude-code");
    let first = chat.say(content).await;
    assert_eq!(chat.say("And now?").await.session(), first.session());

    for call in gateway.model.calls() {
        let types: Vec<Value> =
            call.blocks("image").iter().map(|image| image["source"]["media_type"].clone()).collect();
        assert_eq!(types, ["image/png", "image/jpeg", "image/gif", "image/webp"]);
        assert!(call.mentions(PNG) && call.mentions("What are these?"));
    }
}

#[tokio::test]
async fn a_pdf_and_a_text_file_reach_the_model_and_are_listed_as_input() {
    let gateway = Gateway::start().await;
    let pdf = BASE64_STANDARD.encode("%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n");
    let content = json!([
        {"type": "input_file", "filename": "a.pdf", "file_data": format!("data:application/pdf;base64,{pdf}")},
        {"type": "input_file", "filename": "tides.csv", "file_data": BASE64_STANDARD.encode("\u{feff}høy,06:00")},
        {"type": "input_image", "image_url": format!("data:image/png;base64,{PNG}")},
    ]);
    let body = json!({"model": "claude-code", "input": [{"role": "user", "content": content}]});
    let response = gateway.post("/v1/responses", body).await.ok();
    let call = gateway.model.last_call();
    assert!(call.mentions(&pdf) && call.mentions("høy,06:00") && call.mentions("tides.csv") && call.mentions(PNG));

    let items = gateway.get(&format!("/v1/responses/{}/input_items", response["id"].as_str().unwrap())).await.data();
    assert_eq!(items[0]["content"][0], content[0]);
}
