//! Builds the response of `/metrics`: a process's counters, and gauges that are computed for each scrape.

use std::sync::atomic::AtomicU64;

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::node::Node;

/// The names and escaped values of the labels of one series.
pub type Labels = Vec<(&'static str, String)>;

/// The metrics of one scrape.
#[derive(Default)]
pub struct Gauges(pub Registry);

/// Builds a set of labels. It escapes the values, because the encoder does not.
pub fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    let escape = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    pairs.into_iter().map(|(name, value)| (name, escape(value))).collect()
}

impl Gauges {
    /// Starts with the metrics that sidecars, replay endpoints and mirrors all have. `name` is the process's name.
    pub fn for_node(node: &Node, name: &str) -> Self {
        let mut gauges = Self(node.metrics.registry());
        let identity = labels([("version", env!("CARGO_PKG_VERSION")), ("name", name)]);
        gauges.add(
            "build_info",
            "Always 1. The labels give the version and the name of the process",
            [(identity, 1.0)],
        );
        let is_rejected = node.config_error().is_some();
        gauges.add_unlabelled(
            "config_refused",
            "1 if the configuration file was rejected and the previous settings still apply, otherwise 0",
            u8::from(is_rejected).into(),
        );
        let crate::cache::CacheUsage { memory, disk } = node.cache.usage();
        let tiers = [("memory", memory), ("disk", disk)].map(|(tier, bytes)| (labels([("tier", tier)]), bytes as f64));
        gauges.add("cache_bytes", "Bytes in the memory cache and in the disk cache", tiers);
        gauges
    }

    /// Adds a gauge with one series for each set of labels.
    pub fn add(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, value) in series {
            family.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, family);
    }

    /// Adds a counter with one series for each set of labels.
    pub fn add_counters(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in series {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    /// Adds a gauge that has no labels.
    pub fn add_unlabelled(&mut self, name: &str, help: &str, value: f64) {
        let gauge = Gauge::<f64, AtomicU64>::default();
        gauge.set(value);
        self.0.register(name, help, gauge);
    }

    /// Encodes the metrics in the OpenMetrics text format.
    pub fn text(&self) -> String {
        let mut text = String::new();
        // Writing to a `String` cannot fail.
        _ = prometheus_client::encoding::text::encode(&mut text, &self.0);
        text
    }
}
