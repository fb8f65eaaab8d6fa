//! An endpoint for webhooks, on loopback.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use axum::http::{StatusCode, Uri, header};
use axum::{Json, Router};
use serde_json::Value;
use tokio::sync::mpsc;

use super::within;

pub struct WebhookReceiver {
    pub url: String,
    pub status: Arc<AtomicU16>,
    /// The path, the event, and the status with which it was answered.
    arrivals: mpsc::UnboundedReceiver<(String, Value, u16)>,
}

impl WebhookReceiver {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/hook", listener.local_addr().unwrap());
        let (status, (sender, arrivals)) = (Arc::new(AtomicU16::new(200)), mpsc::unbounded_channel());
        let next_status = status.clone();
        let receive = async move |uri: Uri, Json(event): Json<Value>| {
            let status = next_status.load(Ordering::Relaxed);
            let _ = sender.send((uri.path().to_owned(), event, status));
            (StatusCode::from_u16(status).unwrap(), [(header::LOCATION, "/elsewhere")])
        };
        tokio::spawn(axum::serve(listener, Router::new().fallback(receive)).into_future());
        Self { url, status, arrivals }
    }

    /// The next event that has been answered with this status.
    pub async fn next(&mut self, wanted: u16) -> Value {
        loop {
            let (path, event, status) = within("a webhook", self.arrivals.recv()).await.unwrap();
            assert_eq!(path, "/hook");
            if status == wanted {
                return event;
            }
        }
    }
}
