//! What the endpoint counts, beside what every role does.

use std::fmt::Display;

use coldlog_core::{
    auth::complain,
    gauges::{Gauges, labels},
};
use prometheus_client::metrics::{counter::Counter, family::Family};

use super::Endpoint;

type Counters = Family<[(&'static str, &'static str); 1], Counter>;

#[derive(Default)]
pub struct Metrics {
    pub sent_bytes: Counter,
    requests: Counters,
    refusals: Counters,
}

#[derive(Clone, Copy)]
pub enum Refusal {
    Login,
    Malformed,
    Limit,
    Write,
    Gap,
}

const REFUSALS: [&str; 5] = ["login", "malformed", "limit", "write", "gap"];

impl Metrics {
    pub fn note_request(&self, api: &'static str) {
        self.requests.get_or_create(&[("api", api)]).inc();
    }

    pub fn count_refusal(&self, cause: Refusal) {
        self.refusals.get_or_create(&[("cause", REFUSALS[cause as usize])]).inc();
    }

    #[track_caller]
    pub fn refuse(&self, cause: Refusal, message: impl Display) {
        self.count_refusal(cause);
        complain(message);
    }
}

impl Endpoint {
    pub fn gauges(&self) -> Gauges {
        let Metrics { sent_bytes, requests, refusals } = &self.metrics;
        // A series that appears with its first refusal would hide that one from `increase`.
        REFUSALS.into_iter().for_each(|cause| drop(refusals.get_or_create(&[("cause", cause)])));
        let mut gauges = Gauges::of_node(&self.node, &self.settings.nodes.own().1.to_string());
        gauges.0.register("replay_sent_bytes", "Bytes of batches in replies", sent_bytes.clone());
        gauges.0.register("replay_requests", "Kafka requests, by API", requests.clone());
        gauges.0.register("replay_refusals", "Connections and requests turned away, by cause", refusals.clone());
        gauges.add_one("replay_connections", "Open connections of clients", self.connections.count() as f64);
        gauges.add_one("replay_group_members", "Of the groups that it coordinates", self.groups.members() as f64);
        let rooms = [("requests", &self.request_room), ("replies", &self.reply_room)];
        let rooms = rooms.map(|(kind, room)| (labels([("kind", kind)]), room.taken() as f64));
        gauges.add("replay_buffered_bytes", "Set aside for requests and replies in flight", rooms);
        gauges
    }
}
