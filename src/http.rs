//! The HTTP routes. None of them asks a store anything.

use std::sync::Arc;

use axum::{Router, extract::State, http::header::CONTENT_TYPE, response::IntoResponse, routing::get};

use crate::node::Node;

pub fn routes(node: Arc<Node>) -> Router {
    Router::new().route("/metrics", get(metrics)).with_state(node)
}

async fn metrics(State(node): State<Arc<Node>>) -> impl IntoResponse {
    let metrics = &node.metrics;
    let oldest = node.uploader.activity.running().first().map_or(0.0, |upload| upload.age.as_secs_f64());
    metrics.oldest_upload_age_seconds.set(oldest);
    let (memory, disk) = node.cache.bytes();
    metrics.cache_bytes.get_or_create(&[("tier", "memory")]).set(memory as i64);
    metrics.cache_bytes.get_or_create(&[("tier", "disk")]).set(disk as i64);
    let mut text = String::new();
    let _cannot_fail = prometheus_client::encoding::text::encode(&mut text, &metrics.registry());
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
