//! What a gateway sends to a collector of traces.

use serde_json::{Value, json};

use crate::support::{ADMIN_KEY, Collector, Gateway, NOTHING_WARM, PROVIDER_KEY, Reply, Setup};

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";

/// Its spans go out only when it stops.
fn traced(endpoint: &str) -> Setup {
    let setup = Setup::new().config(NOTHING_WARM);
    setup.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint).env("OTEL_BSP_SCHEDULE_DELAY", "3600000")
}

async fn stop(gateway: &mut Gateway) {
    gateway.terminate();
    assert!(gateway.exited().await.success());
}

fn children<'a>(spans: &'a [Value], parent: &Value, prefix: &str) -> Vec<&'a Value> {
    let is_child = |span: &&Value| span["parent"] == *parent && span["name"].as_str().unwrap().starts_with(prefix);
    spans.iter().filter(is_child).collect()
}

#[track_caller]
fn child<'a>(spans: &'a [Value], parent: &Value, prefix: &str) -> &'a Value {
    let found = children(spans, parent, prefix);
    assert_eq!(found.len(), 1, "{prefix} below {parent} in {spans:#?}");
    found[0]
}

#[tokio::test]
async fn a_trace_leads_from_the_clients_span_to_model_calls_and_tools_and_holds_no_content() {
    let collector = Collector::start().await;
    let mut gateway = traced(&collector.url).env("OTEL_EXPORTER_OTLP_HEADERS", "x-team=blue").start().await;
    gateway.model.push([
        Reply::error(529, "overloaded_error", "private-error").header("retry-after", "0"),
        Reply::bash("echo private-argument; false").usage(120, 7),
        Reply::new().tool(&format!("a b\u{1b}{}", "x".repeat(200)), json!({})).usage(1, 1),
        Reply::says("private-reply").usage(30, 2),
    ]);
    let mut chat = gateway.conversation("claude-code");
    let request = chat.ask("private-prompt").header("traceparent", format!("00-{TRACE}-{PARENT}-01"));
    let session = request.header("tracestate", "vendor=1").await.ok().session();
    stop(&mut gateway).await;

    let spans = collector.spans();
    assert!(spans.iter().all(|span| span["trace"] == TRACE), "{spans:#?}");
    let request = child(&spans, &json!(PARENT), "POST /v1/chat/completions");
    assert_eq!(request["kind"], "SPAN_KIND_SERVER");
    assert_eq!(request["attributes"]["http.response.status_code"], 200);
    assert_eq!(request["resource"]["service.name"], "moorage");
    let turn = child(&spans, &request["id"], "invoke_agent claude-code");
    assert_eq!(turn["attributes"]["gen_ai.conversation.id"], session);
    assert_eq!(turn["attributes"]["moorage.turn.stop_reason"], "end_turn");

    let (start, calls) = (child(&spans, &turn["id"], "start_sandbox"), children(&spans, &turn["id"], "chat "));
    let ends: Vec<_> = calls
        .iter()
        .map(|call| json!([call["attributes"]["error.type"], call["attributes"]["gen_ai.usage.output_tokens"]]))
        .collect();
    assert_eq!(json!(ends), json!([["529", null], [null, 7], [null, 1], [null, 2]]));
    assert_eq!(calls[1]["attributes"]["gen_ai.provider.name"], "anthropic");
    let tool = child(&spans, &turn["id"], "execute_tool Bash");
    assert_eq!(tool["failed"], true);
    let times = [&turn["start"], &start["start"], &start["end"], &calls[0]["start"], &tool["start"], &tool["end"]];
    assert!(times.into_iter().chain([&turn["end"]]).map(|time| time.as_u64().unwrap()).is_sorted(), "{spans:#?}");
    let odd = child(&spans, &turn["id"], "execute_tool a");
    assert_eq!(odd["attributes"]["gen_ai.tool.name"], format!("a?b?{}", "x".repeat(96)));

    let call = gateway.model.last_call();
    assert_eq!(call.header("traceparent").unwrap(), format!("00-{TRACE}-{}-01", calls[3]["id"].as_str().unwrap()));
    assert_eq!(call.header("tracestate"), None);
    assert_eq!(collector.headers()[0]["x-team"], "blue");
    let exported = String::from_utf8_lossy(&collector.bytes()).into_owned();
    for secret in ["private", ADMIN_KEY, PROVIDER_KEY] {
        assert!(!exported.contains(secret), "{secret} is in {exported}");
    }
}

#[tokio::test]
async fn a_message_takes_its_trace_along_and_a_client_decides_on_sampling() {
    let collector = Collector::start().await;
    let mut gateway = traced(&collector.url).env("OTEL_SERVICE_NAME", "agents").start().await;
    let id = super::spawn(&gateway, "shell", "private-name").await;
    let send = gateway.post("/sessions/private-name/messages", json!({"content": "true"}));
    send.header("traceparent", format!("00-{TRACE}-{PARENT}-01")).await.ok();
    gateway.wait_for_event(&id, |frame| frame.event == "result").await;
    gateway.get("/profiles").header("traceparent", format!("00-{TRACE}-{PARENT}-00")).await.ok();
    gateway.get("/keys").header("traceparent", "nonsense").await.ok();
    gateway.get("/healthz").await.ok();
    stop(&mut gateway).await;

    let spans = collector.spans();
    let request = child(&spans, &json!(PARENT), "POST /sessions/{id}/messages");
    assert_eq!(child(&spans, &request["id"], "invoke_agent shell")["resource"]["service.name"], "agents");
    child(&spans, &json!(""), "GET /keys");
    assert!(spans.iter().all(|span| span["name"] != "GET /profiles" && span["name"] != "GET /healthz"), "{spans:#?}");
    assert!(!String::from_utf8_lossy(&collector.bytes()).contains("private"));
}

#[tokio::test]
async fn a_wrong_setting_or_a_collector_that_refuses_is_logged_and_stops_nothing() {
    let collector = Collector::start().await;
    let gateway = traced(&collector.url).env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc").start().await;
    gateway.wait_for_log("no traces are sent: OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf").await;

    let mut gateway = traced(&format!("{}/elsewhere", collector.url)).start().await;
    assert_eq!(super::shell(&gateway, "a", "echo hello").await, "hello");
    stop(&mut gateway).await;
    gateway.wait_for_log("cannot send traces to the collector: it answers with status 404").await;
}
