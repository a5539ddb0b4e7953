//! The HTTP server: metrics, health probes and the status page.
//!
//! Only the status page contacts the stores, and it still responds when all of them are down.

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
use coldlog_core::{gauges::Gauges, sidecar::SidecarMonitor};
use tokio::{net::TcpListener, sync::Mutex, time::Instant};
use tokio_util::sync::CancellationToken;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// The number of control intervals for which the page is cached. It limits how often visitors cause a listing of the
/// index.
const PAGE_MAX_AGE_INTERVALS: u32 = 6;

#[derive(Clone)]
struct StatusPage {
    monitor: Arc<SidecarMonitor>,
    cached: Arc<Mutex<Option<RenderedPage>>>,
}

struct RenderedPage {
    rendered_at: Instant,
    html: Bytes,
}

/// Returns a sidecar's routes: the status page, and those of [`probes`].
pub fn routes(monitor: Arc<SidecarMonitor>, stopping: CancellationToken) -> Router {
    let page = StatusPage { monitor: monitor.clone(), cached: Arc::default() };
    probes(move || metrics::gauges(&monitor), stopping).route("/", get(show_page).with_state(page))
}

/// Returns the routes that every server has: `/metrics`, `/healthz` and `/readyz`.
pub fn probes(gauges: impl Fn() -> Gauges + Clone + Send + Sync + 'static, stopping: CancellationToken) -> Router {
    let show_metrics = async move || {
        let text = blocking(move || Ok(gauges().text())).await;
        or_internal_error(text.map(|text| ([(CONTENT_TYPE, OPEN_METRICS)], text)))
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

/// Starts serving the routes in the background, and returns the address that was bound.
pub async fn serve(address: &str, routes: Router) -> Result<String> {
    let listener = TcpListener::bind(address).await.context(format_args!("cannot listen on {address}"));
    let listener = listener.map_err(|error| error.with_kind(Kind::Config))?;
    let bound = listener.local_addr()?.to_string();
    coldlog_common::runtime::spawn_essential("HTTP server", axum::serve(listener, routes).into_future());
    Ok(bound)
}

async fn show_page(State(StatusPage { monitor, cached }): State<StatusPage>) -> impl IntoResponse {
    let mut cached = cached.lock_owned().await;
    // The work continues if the client disconnects, so that the next request can use its result.
    let html = detached(async move {
        let max_age = monitor.node.control.settings().interval * PAGE_MAX_AGE_INTERVALS;
        if let Some(page) = cached.as_ref().filter(|page| page.rendered_at.elapsed() < max_age) {
            return Ok(page.html.clone());
        }
        let cluster = monitor.node.status().collect(Some(monitor.heartbeat())).await;
        let html = blocking(move || Ok(Bytes::from(page::render(&cluster, monitor.name()).into_string()))).await?;
        Ok(cached.insert(RenderedPage { rendered_at: Instant::now(), html }).html.clone())
    });
    let headers = [
        (CONTENT_TYPE, "text/html; charset=utf-8"),
        (CONTENT_SECURITY_POLICY, "default-src 'none'; style-src 'unsafe-inline'; img-src data:"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
    ];
    or_internal_error(html.await.map(|html| (headers, html)))
}

fn or_internal_error<T>(reply: Result<T>) -> Result<T, (StatusCode, String)> {
    reply.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}
