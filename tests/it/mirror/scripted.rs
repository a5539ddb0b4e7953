//! An HTTP server that a test answers for.

use std::sync::Arc;

use axum::{Router, body::to_bytes, extract::Request};
use bytes::Bytes;
use http::{StatusCode, request::Parts};
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

pub trait Script: Send + 'static {
    fn answer(&mut self, request: &Parts, body: Bytes) -> (u16, Value);
}

pub struct Scripted<S> {
    pub url: String,
    script: Arc<Mutex<S>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

impl<S: Script> Scripted<S> {
    pub async fn start(script: S) -> Self {
        let script = Arc::new(Mutex::new(script));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let shared = script.clone();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let answer = async move |request: Request| {
            let (parts, body) = request.into_parts();
            let body = to_bytes(body, usize::MAX).await.unwrap_or_default();
            let (status, json) = shared.lock().answer(&parts, body);
            (StatusCode::from_u16(status).unwrap(), json.to_string())
        };
        let server = tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
        Self { url, script, _server: AbortOnDropHandle::new(server) }
    }

    pub fn script(&self) -> MutexGuard<'_, S> {
        self.script.lock()
    }
}

pub fn header<'a>(request: &'a Parts, name: &str) -> Option<&'a str> {
    request.headers.get(name).map(|value| value.to_str().unwrap())
}
