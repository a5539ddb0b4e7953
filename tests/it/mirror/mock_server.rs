//! A mock HTTP server whose responses come from a handler that the test provides.

use std::sync::Arc;

use axum::{Router, body::to_bytes, extract::Request};
use bytes::Bytes;
use http::{StatusCode, request::Parts};
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

/// The state and request handler of a mock server.
pub trait Handler: Send + 'static {
    /// Returns the status and JSON body of the response.
    fn respond(&mut self, request: &Parts, body: Bytes) -> (u16, Value);
}

/// A running mock server on loopback. It stops when it is dropped.
pub struct MockServer<S> {
    pub url: String,
    handler: Arc<Mutex<S>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

impl<S: Handler> MockServer<S> {
    pub async fn start(handler: S) -> Self {
        let handler = Arc::new(Mutex::new(handler));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let shared = handler.clone();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let answer = async move |request: Request| {
            let (parts, body) = request.into_parts();
            let body = to_bytes(body, usize::MAX).await.unwrap_or_default();
            let (status, json) = shared.lock().respond(&parts, body);
            (StatusCode::from_u16(status).unwrap(), json.to_string())
        };
        let server = tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
        Self { url, handler, _server: AbortOnDropHandle::new(server) }
    }

    /// Locks the handler, so that a test can inspect or change its state.
    pub fn handler(&self) -> MutexGuard<'_, S> {
        self.handler.lock()
    }
}

pub fn header<'a>(request: &'a Parts, name: &str) -> Option<&'a str> {
    request.headers.get(name).map(|value| value.to_str().unwrap())
}
