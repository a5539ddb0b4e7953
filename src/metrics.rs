//! What `/metrics` shows.

use std::sync::atomic::AtomicU64;

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

#[derive(Default)]
pub struct Metrics {
    pub uploaded_bytes: Counter,
    pub downloaded_bytes: Counter,
    pub oldest_upload_age_seconds: Gauge<f64, AtomicU64>,
    pub scrub_problems: Family<[(&'static str, &'static str); 1], Gauge>,
    pub lookups: Counter,
    pub lookup_seconds: Counter<f64, AtomicU64>,
    pub cache_bytes: Family<[(&'static str, &'static str); 1], Gauge>,
}

impl Metrics {
    pub fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("coldlog");
        registry.register("uploaded_bytes", "Log bytes archived", self.uploaded_bytes.clone());
        registry.register("downloaded_bytes", "Bytes of segments read from stores", self.downloaded_bytes.clone());
        registry.register(
            "oldest_upload_age_seconds",
            "Age of the oldest waiting or running upload, or 0 if there is none",
            self.oldest_upload_age_seconds.clone(),
        );
        registry.register("lookups", "Segments that Kafka's metadata manager looked up", self.lookups.clone());
        registry.register("lookup_seconds", "Time that those lookups took", self.lookup_seconds.clone());
        registry.register("scrub_problems", "What the latest scrub found, by kind", self.scrub_problems.clone());
        registry.register("cache_bytes", "Bytes in each tier of the cache", self.cache_bytes.clone());
        registry
    }
}
