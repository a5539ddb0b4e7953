//! What the index says of each partition, in brief.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use coldlog_api::v1;
use coldlog_common::{
    error::{Context, Result},
    runtime::within,
};
use coldlog_format::kafka::{Topic, epochs::Epochs};
use futures::{StreamExt, stream};

use crate::{
    cluster::heartbeat::PartitionName,
    index::{Index, Partition},
    node::Node,
};

const PARALLEL_TOPICS: usize = 4;
const PARALLEL_LISTINGS: usize = 16;
const LONGEST_WAIT: Duration = Duration::from_secs(120);

/// By topic. None where a listing failed.
#[derive(Default)]
pub struct Archived(Option<BTreeMap<String, Option<Partitions>>>);

pub type Partitions = BTreeMap<PartitionName, Option<Brief>>;

#[derive(Clone, Default)]
pub struct Brief {
    pub since_ms: Option<i64>,
    pub offsets: Option<v1::OffsetRange>,
    pub gaps: Vec<v1::OffsetRange>,
    /// When the plugin last stored one of the segments that readers see.
    pub last_from_kafka_ms: Option<i64>,
    /// By the store's id.
    stored: BTreeMap<u32, Total>,
}

#[derive(Clone, Copy, Default)]
pub struct Total {
    pub bytes: u64,
    pub last_upload_ms: Option<i64>,
}

impl Archived {
    pub async fn list(node: &Node, problems: &mut Vec<String>) -> Self {
        let mut archived = Self::default();
        let list = async {
            let names = node.index.topic_names().await?;
            let topics = archived.0.insert(names.iter().map(|name| (name.to_string(), None)).collect());
            let list = |name: Topic| async move { (name.to_string(), list_topic(node, &name).await) };
            let mut listings = stream::iter(names).map(list).buffer_unordered(PARALLEL_TOPICS);
            while let Some((name, listed)) = listings.next().await {
                let mut complain = |error| problems.push(format!("cannot list {name}: {error}"));
                let Ok(briefs) = listed.map_err(&mut complain) else { continue };
                if briefs.is_empty() {
                    topics.remove(&name);
                    continue;
                }
                let partitions =
                    briefs.into_iter().map(|(id, brief)| (id, brief.map_err(&mut complain).ok())).collect();
                topics.insert(name, Some(partitions));
            }
            Ok(())
        };
        if let Err(error) = within(LONGEST_WAIT, list).await {
            problems.push(format!("cannot list the archive: {error}"));
        }
        archived
    }

    pub fn topic_names(&self) -> impl Iterator<Item = &String> {
        self.0.iter().flat_map(BTreeMap::keys)
    }

    /// Every partition that could be listed, in order.
    pub fn briefs(&self) -> impl Iterator<Item = (&PartitionName, &Brief)> {
        let partitions = self.0.iter().flat_map(BTreeMap::values).flatten().flatten();
        partitions.filter_map(|(name, brief)| Some((name, brief.as_ref()?)))
    }

    pub fn of(&self, topic: &str) -> Option<&Partitions> {
        static NOTHING: Partitions = BTreeMap::new();
        self.0.as_ref()?.get(topic).map_or(Some(&NOTHING), Option::as_ref)
    }

    pub fn brief(&self, name: &PartitionName) -> Option<&Brief> {
        static NOTHING: Brief = Brief {
            since_ms: None,
            offsets: None,
            gaps: Vec::new(),
            last_from_kafka_ms: None,
            stored: BTreeMap::new(),
        };
        self.of(&name.topic)?.get(name).map_or(Some(&NOTHING), Option::as_ref)
    }

    /// Of every topic.
    pub fn total(&self, is_in_store: impl Fn(u32) -> bool) -> Option<Total> {
        let topics: Vec<&Partitions> = self.0.as_ref()?.values().map(Option::as_ref).collect::<Option<_>>()?;
        total(topics.into_iter().flat_map(BTreeMap::values).map(Option::as_ref), is_in_store)
    }
}

/// Unknown if any part is.
pub fn total<'a>(briefs: impl Iterator<Item = Option<&'a Brief>>, is_in_store: impl Fn(u32) -> bool) -> Option<Total> {
    let mut total = Total::default();
    for brief in briefs {
        brief?.stored.iter().filter(|(store, _)| is_in_store(**store)).for_each(|(_, part)| total.add(*part));
    }
    Some(total)
}

impl Total {
    fn add(&mut self, other: Self) {
        *self = Self { bytes: self.bytes + other.bytes, last_upload_ms: self.last_upload_ms.max(other.last_upload_ms) };
    }
}

async fn list_topic(node: &Node, topic: &Topic) -> Result<Vec<(PartitionName, Result<Brief>)>> {
    // An index of its own is fresh, and is not kept.
    let partitions = Index::new(node.archive.clone()).current_partitions_named(topic).await?;
    let list = |partition: Arc<Partition>| async move {
        ((&partition.id).into(), brief(node, &partition).await.context(&partition.id))
    };
    Ok(stream::iter(partitions).map(list).buffer_unordered(PARALLEL_LISTINGS).collect().await)
}

async fn brief(node: &Node, partition: &Arc<Partition>) -> Result<Brief> {
    let view = partition.view().await?;
    let mut brief = Brief { since_ms: view.since_ms(), ..Brief::default() };
    for entry in view.live() {
        let stored = Total { bytes: entry.stored_size, last_upload_ms: Some(entry.stored_at_ms) };
        brief.stored.entry(entry.store.0).or_default().add(stored);
    }
    if !view.is_deleted() {
        brief.last_from_kafka_ms =
            view.kafkas().map(|entry| entry.stored_at_ms).max().filter(|_| !view.is_deleted_by_kafka());
        let lineage = node.reader.lineage(partition, view, &Epochs::default()).await?;
        let range = |offsets: std::ops::Range<i64>| v1::OffsetRange { start: offsets.start, end: offsets.end };
        (brief.offsets, brief.gaps) = (lineage.offsets().map(range), lineage.gaps().map(range).collect());
    }
    Ok(brief)
}
