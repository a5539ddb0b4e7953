//! The HTTP routes. Only the page asks a store anything, and it answers with every store down.

mod charts;
mod metrics;
mod page;

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    http::{
        StatusCode,
        header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    },
    response::IntoResponse,
    routing::get,
};
use bytes::Bytes;
use tokio::{sync::Mutex, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::{
    ambient::{blocking, detached},
    error::Result,
    watch::{Watch, status},
};

/// However many look at the page, the index is listed no more often than this.
const PAGE_LASTS_INTERVALS: u32 = 6;

#[derive(Clone)]
struct Site {
    watch: Arc<Watch>,
    stopping: CancellationToken,
    page: Arc<Mutex<Option<(Instant, Bytes)>>>,
}

pub fn routes(watch: Arc<Watch>, stopping: CancellationToken) -> Router {
    Router::new()
        .route("/", get(show_page))
        .route("/metrics", get(show_metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(show_readiness))
        .with_state(Site { watch, stopping, page: Arc::default() })
}

async fn show_readiness(State(site): State<Site>) -> impl IntoResponse {
    if site.stopping.is_cancelled() {
        (StatusCode::SERVICE_UNAVAILABLE, "stopping\n")
    } else {
        (StatusCode::OK, "ready\n")
    }
}

async fn show_metrics(State(site): State<Site>) -> impl IntoResponse {
    let text = blocking(move || Ok(metrics::text(&site.watch))).await;
    or_failure(text.map(|text| ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)))
}

async fn show_page(State(Site { watch, page, .. }): State<Site>) -> impl IntoResponse {
    let mut last = page.lock_owned().await;
    // A visitor who leaves does not waste the listing.
    let html = detached(async move {
        let lasts = watch.node.control.settings().interval * PAGE_LASTS_INTERVALS;
        if let Some((_, html)) = last.as_ref().filter(|(made, _)| made.elapsed() < lasts) {
            return Ok(html.clone());
        }
        let cluster = status::cluster(&watch.node, Some(watch.heartbeat())).await;
        let html = blocking(move || Ok(Bytes::from(page::page(&cluster, watch.name()).into_string()))).await?;
        Ok(last.insert((Instant::now(), html)).1.clone())
    });
    let headers = [
        (CONTENT_TYPE, "text/html; charset=utf-8"),
        (CONTENT_SECURITY_POLICY, "default-src 'none'; style-src 'unsafe-inline'; img-src data:"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
    ];
    or_failure(html.await.map(|html| (headers, html)))
}

fn or_failure<T>(reply: Result<T>) -> Result<T, (StatusCode, String)> {
    reply.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}
