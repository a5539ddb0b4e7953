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
use coldlog_common::{
    error::{Context, Kind, Result},
    runtime::{blocking, detached},
};
use coldlog_core::{
    cluster::{Watch, status},
    gauges::Gauges,
};
use tokio::{net::TcpListener, sync::Mutex, time::Instant};
use tokio_util::sync::CancellationToken;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// However many look at the page, the index is listed no more often than this.
const PAGE_LASTS_INTERVALS: u32 = 6;

#[derive(Clone)]
struct Site {
    watch: Arc<Watch>,
    page: Arc<Mutex<Option<(Instant, Bytes)>>>,
}

/// A sidecar's.
pub fn routes(watch: Arc<Watch>, stopping: CancellationToken) -> Router {
    let site = Site { watch: watch.clone(), page: Arc::default() };
    probes(move || metrics::gauges(&watch), stopping).route("/", get(show_page).with_state(site))
}

/// Those that every role has.
pub fn probes(gauges: impl Fn() -> Gauges + Clone + Send + Sync + 'static, stopping: CancellationToken) -> Router {
    let show_metrics = async move || {
        let text = blocking(move || Ok(gauges().text())).await;
        or_failure(text.map(|text| ([(CONTENT_TYPE, OPEN_METRICS)], text)))
    };
    let show_readiness = async move || match stopping.is_cancelled() {
        true => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
        false => (StatusCode::OK, "ready\n"),
    };
    Router::new()
        .route("/metrics", get(show_metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(show_readiness))
}

/// Gives the address that was bound.
pub async fn serve(address: &str, routes: Router) -> Result<String> {
    let listener = TcpListener::bind(address).await.context(format_args!("cannot listen on {address}"));
    let listener = listener.map_err(|error| error.with_kind(Kind::Config))?;
    let bound = listener.local_addr()?.to_string();
    coldlog_common::runtime::spawn_essential("HTTP server", axum::serve(listener, routes).into_future());
    Ok(bound)
}

async fn show_page(State(Site { watch, page }): State<Site>) -> impl IntoResponse {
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
