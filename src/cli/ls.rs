//! The `ls` command, which lists the archived topics or the segments of one topic.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use clap::Args;
use coldlog_common::error::Result;
use coldlog_core::{
    config::Config,
    index::{Archive, ArchivedTopic, Index, IndexView, Lineage},
    node::Node,
};
use coldlog_format::{
    kafka::{Topic, Uuid, epochs::Epochs},
    segment::{Entry, LogVersion, Origin, StoreId},
};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::{CommandOutcome, GlobalOptions, open_existing, output, topic};
use crate::format;

const PARALLEL_TOPICS: usize = 8;

#[derive(Args)]
pub struct Ls {
    /// The topic whose segments to list [default: list all topics]
    #[arg(value_parser = Topic::new)]
    topic: Option<Topic>,
    /// Select an earlier topic that had this name, by its topic id [default: the newest topic]
    #[arg(long, value_name = "ID", value_parser = Uuid::parse, requires = "topic", allow_hyphen_values = true)]
    topic_id: Option<Uuid>,
    #[command(flatten)]
    history: topic::HistoryFlags,
}

impl Ls {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let mut node = open_existing(config).await?;
        node.index = Index::with_visibility(node.archive.clone(), self.history.visibility()).into();
        match &self.topic {
            Some(name) => {
                list_segments(&node, &topic::find(&node.index, name, self.topic_id).await?, self.history, common.json)
                    .await
            }
            None => list_topics(&node, common.json).await,
        }
    }
}

async fn list_topics(node: &Node, json: bool) -> Result<CommandOutcome> {
    let names = node.index.topic_names().await?;
    let mut loads = stream::iter(&names).map(|name| node.index.topics_named(name)).buffered(PARALLEL_TOPICS);
    let mut topics = Vec::new();
    let mut verdict = CommandOutcome::Success;
    while let Some(loaded) = loads.next().await {
        match loaded {
            Ok(loaded) => topics.extend(loaded.into_iter().filter(|topic| !topic.is_empty())),
            Err(error) => {
                output::print_error(&error);
                verdict = CommandOutcome::ProblemsFound;
            }
        }
    }
    let bytes = |topic: &ArchivedTopic| topic.segments().map(|entry| entry.size).sum::<u64>();
    let stored_bytes = |topic: &ArchivedTopic| topic.segments().map(|entry| entry.stored_size).sum::<u64>();
    if json {
        let describe = |topic: &ArchivedTopic| {
            json!({
                "topic": topic.name.as_str(),
                "topic_id": topic.id.to_string(),
                "partitions": topic.partitions.len(),
                "segments": topic.segments().count(),
                "bytes": bytes(topic),
                "stored_bytes": stored_bytes(topic),
            })
        };
        output::print(topics.iter().map(describe).collect::<Value>())?;
    } else {
        let row = |topic: &ArchivedTopic| {
            [
                topic.name.to_string(),
                topic.id.to_string(),
                topic.partitions.len().to_string(),
                topic.segments().count().to_string(),
                ByteSize(bytes(topic)).to_string(),
                ByteSize(stored_bytes(topic)).to_string(),
                format::time(topic.segments().map(|entry| entry.max_timestamp).max().unwrap_or(-1)),
            ]
        };
        let columns = ["TOPIC", "ID", ">PARTITIONS", ">SEGMENTS", ">SIZE", ">STORED", "NEWEST RECORD"];
        output::print(output::table(columns, topics.iter().map(row)))?;
    }
    Ok(verdict)
}

async fn list_segments(
    node: &Node,
    topic: &ArchivedTopic,
    history: topic::HistoryFlags,
    json: bool,
) -> Result<CommandOutcome> {
    let stores = store_names(&node.archive, topic).await;
    let mut described = Vec::new();
    let mut rows = Vec::new();
    let history_of_archive = &Epochs::default();
    let lineages = topic
        .partitions
        .iter()
        .map(|(partition, view)| node.reader.lineage(partition, view.clone(), history_of_archive));
    let lineages: Vec<_> = stream::iter(lineages).buffered(topic::PARALLEL_PARTITIONS).try_collect().await?;
    for ((partition, view), lineage) in topic.partitions.iter().zip(lineages) {
        history.print_notes(&partition.id, &lineage);
        let copies = view.live().filter(|entry| entry.origin == Origin::Tier);
        let versions: BTreeSet<u32> = copies.map(|entry| LogVersion::of(&entry.key).number).collect();
        let id = &partition.id;
        let shown = lineage.version.number;
        if versions.iter().any(|number| *number != shown) {
            let all = versions.iter().map(u32::to_string).collect::<Vec<_>>().join(", ");
            output::print_note(format_args!("{id} is shown at log version {shown}; --log-version takes one of {all}"));
        }
        if json {
            described.push(describe_partition(partition.id.number, view, &lineage, &stores));
        } else {
            rows.extend(partition_rows(partition.id.number, view, &lineage, &stores));
        }
    }
    if json {
        output::print(
            json!({ "topic": topic.name.as_str(), "topic_id": topic.id.to_string(), "partitions": described }),
        )?;
    } else {
        let columns = [
            ">PARTITION",
            ">FIRST OFFSET",
            ">LAST OFFSET",
            ">SIZE",
            "NEWEST RECORD",
            "EPOCH",
            "ORIGIN",
            "STORE",
            ">STORED SIZE",
        ];
        output::print(output::table(columns, rows))?;
    }
    Ok(CommandOutcome::Success)
}

/// Returns the live segments that `ls` shows. It leaves out the segments that `coldlog tier` uploaded for another log
/// version, and those replaced by a compacted log that Kafka has since tiered.
fn shown_segments<'a>(view: &'a IndexView, lineage: &Lineage) -> impl Iterator<Item = &'a Entry> {
    let is_of_version = |entry: &&Entry| entry.origin != Origin::Tier || LogVersion::of(&entry.key) == lineage.version;
    view.live().filter(is_of_version).filter(|entry| !lineage.is_replaced(entry))
}

fn origin(entry: &Entry) -> &'static str {
    match entry.key {
        key if key.is_attached() => "attached",
        key if key.is_from_backup() => "backup",
        _ => entry.origin.name(),
    }
}

type StoreNames = BTreeMap<StoreId, String>;

/// Returns the names of the stores that the topic uses, and warns of any that is unreachable or not configured.
async fn store_names(archive: &Archive, topic: &ArchivedTopic) -> StoreNames {
    let mut names = StoreNames::new();
    for id in topic.segments().map(|entry| entry.store).collect::<BTreeSet<_>>() {
        match archive.stores.named_store(id).await {
            Ok(named) => drop(names.insert(id, named.name.clone())),
            Err(error) => output::print_note(format_args!("warning: {error}")),
        }
    }
    names
}

fn describe_partition(number: i32, view: &IndexView, lineage: &Lineage, stores: &StoreNames) -> Value {
    let describe = |entry: &Entry| {
        json!({
            "id": entry.key.id.to_string(),
            "start_offset": entry.key.start,
            "end_offset": entry.key.end,
            "size": entry.size,
            "stored_size": entry.stored_size,
            "store": stores.get(&entry.store),
            "max_timestamp": entry.max_timestamp,
            "origin": origin(entry),
            "first_epoch": entry.first_epoch,
            "last_epoch": entry.key.last_epoch,
        })
    };
    json!({
        "partition": number,
        "start_offset": lineage.offsets().map(|offsets| offsets.start),
        "end_offset": lineage.offsets().map(|offsets| offsets.end),
        "gaps": lineage.gaps().map(|gap| json!({ "start": gap.start, "end": gap.end })).collect::<Value>(),
        "log_version": lineage.version.number,
        "segments": shown_segments(view, lineage).map(describe).collect::<Value>(),
    })
}

fn partition_rows(number: i32, view: &IndexView, lineage: &Lineage, stores: &StoreNames) -> Vec<[String; 9]> {
    let segments = shown_segments(view, lineage).map(|entry| {
        let first = entry.first_epoch;
        let last = entry.key.last_epoch;
        let epochs = if first == last { first.to_string() } else { format!("{first}-{last}") };
        let size = ByteSize(entry.size).to_string();
        let newest = format::time(entry.max_timestamp);
        let store = stores.get(&entry.store).cloned().unwrap_or_else(|| format!("unknown ({})", entry.store));
        (
            entry.key.offsets(),
            [size, newest, epochs, origin(entry).into(), store, ByteSize(entry.stored_size).to_string()],
        )
    });
    let gaps = lineage.gaps().map(|gap| (gap, ["", "GAP: not archived", "", "", "", ""].map(String::from)));
    let mut rows: Vec<_> = segments.chain(gaps).collect();
    rows.sort_by_key(|(offsets, _)| offsets.start);
    rows.into_iter()
        .map(|(offsets, [size, newest, epochs, origin, store, stored])| {
            [
                number.to_string(),
                offsets.start.to_string(),
                (offsets.end - 1).to_string(),
                size,
                newest,
                epochs,
                origin,
                store,
                stored,
            ]
        })
        .collect()
}
