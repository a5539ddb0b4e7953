//! The whole cluster at one moment: the heartbeats, held against a fresh listing of the index.

mod archived;
pub mod figures;
mod sidecars;
mod topics;
mod traffic;

use std::collections::BTreeMap;

use coldlog_api::v1;
use coldlog_common::{error::Result, runtime, runtime::within};

use self::archived::Archived;
use super::{
    PATIENCE,
    heartbeat::Heartbeat,
    holders::Holders,
    mirrors::{self, Report, Reports},
};
use crate::{control::State, index::ArchiveFacts, node::Node};

const GIB: f64 = (1u64 << 30) as f64;

struct Gathered<'a> {
    node: &'a Node,
    now_ms: i64,
    beats: Vec<Heartbeat>,
    /// Whether some sidecar may be missing from them.
    lacks_beats: bool,
    changes: Option<std::sync::Arc<State>>,
    facts: Option<std::sync::Arc<ArchiveFacts>>,
    archived: Archived,
}

/// What cannot be read is unknown, and a problem. A sidecar gives its own heartbeat, which needs no store.
pub async fn cluster(node: &Node, own: Option<Heartbeat>) -> v1::Cluster {
    let mut problems = Vec::new();
    let mut or_problem = |what: &str, error: coldlog_common::error::Error| problems.push(format!("{what}: {error}"));
    // In this order, a sidecar can have taken up no change that is not seen here.
    let read = within(PATIENCE, Heartbeat::read_all(&node.archive)).await;
    let mut beats = BTreeMap::new();
    let mut lacks_beats = read.is_err();
    let answers = read.is_ok();
    for (name, beat) in read.map_err(|error| or_problem("cannot read the heartbeats", error)).unwrap_or_default() {
        match beat {
            Ok(beat) => drop(beats.insert(name, beat)),
            Err(error) => {
                lacks_beats = true;
                or_problem(&format!("sidecar {name}"), error);
            }
        }
    }
    beats.extend(own.map(|own| (own.name.clone(), own)));
    let mut changes = None;
    let mut archived = Archived::default();
    let mut reports = Reports::new();
    let mut facts = None;
    if answers {
        let read = within(PATIENCE, node.archive.facts()).await;
        facts = read.map_err(|error| or_problem("cannot read the archive's owner", error)).ok();
        let read = within(PATIENCE, Report::read_all(&node.archive)).await;
        reports = read.map_err(|error| or_problem("cannot read the mirrors' reports", error)).unwrap_or_default();
        let refreshed: Result<_> = within(PATIENCE * 3, node.control.refresh()).await;
        changes = refreshed.map_err(|error| or_problem("cannot read the run-time changes", error)).ok();
        archived = Archived::list(node, &mut problems).await;
    }
    let beats = beats.into_values().collect();
    let mut cluster =
        Gathered { node, now_ms: runtime::now_ms(), beats, lacks_beats, changes, facts, archived }.describe(problems);
    mirrors::describe(reports, &node.control.known(), &mut cluster);
    cluster
}

impl Gathered<'_> {
    fn live(&self) -> impl Iterator<Item = &Heartbeat> + Clone {
        self.beats.iter().filter(|beat| beat.is_live(self.now_ms))
    }

    /// The topics that Kafka tiered and no broker has, except those from before a takeover, which are there on purpose.
    fn topics_on_no_broker(&self) -> Vec<String> {
        let Some(facts) = self.facts.as_deref().filter(|_| !self.lacks_beats) else { return Vec::new() };
        let holders = Holders::of(&self.beats, facts);
        let briefs: Vec<_> = self.archived.briefs().collect();
        let mut problems = Vec::new();
        for topic in briefs.chunk_by(|(a, _), (b, _)| (&a.topic, &a.topic_id) == (&b.topic, &b.topic_id)) {
            let name = &topic[0].0.topic;
            let id = &topic[0].0.topic_id;
            let since_ms = topic.iter().filter_map(|(_, brief)| brief.since_ms).min();
            let is_recent = topic.iter().any(|(_, brief)| brief.last_from_kafka_ms > facts.taken_over_ms());
            if is_recent && holders.is_on_no_broker(id, since_ms) {
                problems.push(format!(
                    "no broker has topic {name} ({id}), and its records are still readable. If the cluster lost it, \
                     run `coldlog restore`; if it was deleted, `coldlog gc --topic-id {id}` lists what to erase"
                ));
            }
        }
        problems
    }

    fn describe(&self, mut problems: Vec<String>) -> v1::Cluster {
        let sidecars = self.sidecars(&mut problems);
        let pauses = self.pauses();
        let topics = self.topics(&pauses, &mut problems);
        problems.extend(self.topics_on_no_broker());
        let prices = self.node.config().prices;
        let live = self.live().collect::<Vec<_>>();
        v1::Cluster {
            at_ms: self.now_ms,
            stores: self.stores(&topics, &mut problems),
            throughput: traffic::throughput(&live),
            monthly_storage_cost: self
                .archived
                .total(|_| true)
                .map(|total| total.bytes as f64 / GIB * prices.gib_month),
            monthly_request_cost: traffic::monthly_cost(&live, prices).filter(|_| !self.lacks_beats),
            sidecars,
            topics,
            pauses,
            problems,
            ..Default::default()
        }
    }
}
