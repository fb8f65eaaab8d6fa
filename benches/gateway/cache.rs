//! The share of each call's input that the scripted provider reads from its prompt cache.

use serde_json::json;

use crate::bare;
use crate::figures::target;
use crate::support::{Call, Reply};

/// The size of the first message, in words of a token each. A compaction happens only in a long conversation.
const FIRST_MESSAGE_WORDS: usize = 100_000;

pub async fn shares() {
    let gateway = crate::gateway(crate::agent::PIPES).await;
    let model = &gateway.model;
    model.script(|_| Reply::says("Noted."));
    for (name, first) in [("short", "Hello.".to_owned()), ("long", "abc ".repeat(FIRST_MESSAGE_WORDS))] {
        let mut bare = bare::Pipes::start(model, bare::Switches::Gateway);
        bare.turn(&first).await;
        bare.turn("Go on.").await;
        let baseline = model.last_call().cached_percent();
        println!("{:<44} {baseline:6.2}%", format!("{name} conversation: bare CLI, a follow-up"));
        let show = |what: &str, call: &Call| {
            println!("  {what:<42} {:6.2}% of {} tokens", call.cached_percent(), call.tokens.total);
            target("points below the bare CLI", baseline - call.cached_percent(), 2.0);
        };

        let tools = json!([{"type": "function", "function": {"name": "weather"}}]);
        let mut chat = gateway.conversation("pipes").system("It is noon.").field("tools", tools);
        let session = chat.say(first).await.session();
        chat.say("Go on.").await;
        show("a follow-up", &model.last_call());
        let mut fork = chat.clone();
        chat.messages[0]["content"] = "It is night.".into();
        chat.say("Go on.").await;
        show("another system text", &model.last_call());

        chat.fields["response_format"] = json!({"type": "json_object"});
        model.push(Reply::says("{}"));
        chat.say("As JSON.").await;
        show("a `response_format`", &model.last_call());
        chat.fields["response_format"] = json!(null);
        chat.fields["tool_choice"] = "required".into();
        model.push(Reply::new().tool("weather", json!({})));
        let call = chat.say("Call.").await.tool_calls().remove(0);
        show("`tool_choice` required", &model.last_call());
        chat.fields["tool_choice"] = "none".into();
        chat.answer(&call, "Rain.").send().await.ok();
        show("`tool_choice` none", &model.last_call());

        gateway.act(&session, "stop").await;
        chat.say("Awake?").await;
        show("after hibernation", &model.last_call());
        fork.say("Otherwise.").await;
        show("a fork", &model.last_call());
        if name == "long" {
            model.push([Reply::says("Full.").usage(990_000, 5), Reply::says("<summary>All of it.</summary>")]);
            chat.say("Fill it.").await;
            chat.say("Go on.").await;
            show("a compaction", model.calls().iter().rfind(|call| call.class() == "compaction").unwrap());
        }
    }
}
