//! A page of metrics: a process's counters, and gauges that are worked out for each scrape.

use std::sync::atomic::AtomicU64;

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::node::Node;

pub type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub struct Gauges(pub Registry);

/// The encoder writes values as they are.
pub fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    let escape = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    pairs.into_iter().map(|(name, value)| (name, escape(value))).collect()
}

impl Gauges {
    /// What every role has.
    pub fn of_node(node: &Node, name: &str) -> Self {
        let mut gauges = Self(node.metrics.registry());
        let about = labels([("version", env!("CARGO_PKG_VERSION")), ("name", name)]);
        gauges.add("build_info", "1, with the process's version and name", [(about, 1.0)]);
        let is_refused = node.config_error.lock().is_some();
        gauges.add_one("config_refused", "1 while the file is not in force", u8::from(is_refused).into());
        let (memory, disk) = node.cache.bytes();
        let tiers = [("memory", memory), ("disk", disk)].map(|(tier, bytes)| (labels([("tier", tier)]), bytes as f64));
        gauges.add("cache_bytes", "Bytes in each tier of the cache", tiers);
        gauges
    }

    pub fn add(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, value) in series {
            family.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, family);
    }

    pub fn add_counters(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in series {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    pub fn add_one(&mut self, name: &str, help: &str, value: f64) {
        let gauge = Gauge::<f64, AtomicU64>::default();
        gauge.set(value);
        self.0.register(name, help, gauge);
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        let _cannot_fail = prometheus_client::encoding::text::encode(&mut text, &self.0);
        text
    }
}
