//! `coldlog policy`.

use std::{collections::BTreeSet, time::Duration};

use bytesize::ByteSize;
use clap::Args;
use futures::{StreamExt, stream};
use serde::Serialize;

use super::{Common, Verdict, output};
use crate::{
    config::Config,
    error::Result,
    kafka::Topic,
    node::Node,
    policy::{Keep, Policies, Rule},
    segment::Origin,
};

const PARALLEL_TOPICS: usize = 8;

#[derive(Args)]
pub struct Policy {
    /// It need not exist yet [default: every topic in the archive]
    #[arg(value_parser = Topic::new)]
    topic: Option<Topic>,
}

#[derive(Serialize)]
struct Explanation {
    topic: String,
    /// None if the defaults apply.
    rule: Option<RuleName>,
    /// Later rules that match, and lose.
    also_matches: Vec<RuleName>,
    enabled: bool,
    store: String,
    compression: &'static str,
    encryption_key: Option<String>,
    retention_ms: Option<u64>,
    retention_bytes: Option<u64>,
    keep_local_ms: Option<u64>,
    keep_local_bytes: Option<u64>,
    keep_deleted_ms: u64,
    /// None until something is archived, or if the archive cannot be read.
    retention_owner: Option<Owner>,
    warnings: Vec<String>,
    #[serde(skip)]
    limits: (Keep, Keep),
}

#[derive(Serialize)]
struct RuleName {
    r#match: String,
    line: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Owner {
    Kafka,
    Coldlog,
    Both,
}

impl Policy {
    pub async fn run(self, common: &Common, config: &Config) -> Result<Verdict> {
        let node = Node::open(config, None, None).await?;
        // The rules can be explained with no archive, as before `init`.
        let cannot_read = |error| output::note(format_args!("warning: cannot read the archive: {error}"));
        let topics = match &self.topic {
            Some(topic) => vec![topic.clone()],
            None => node.index.topic_names().await.map_err(cannot_read).unwrap_or_default(),
        };
        let explain = async |topic| {
            explain(&config.policies, topic, origins(&node, topic).await.map_err(cannot_read).unwrap_or_default())
        };
        let explained: Vec<Explanation> = stream::iter(&topics).map(explain).buffered(PARALLEL_TOPICS).collect().await;
        let mut warnings: Vec<String> = config.policies.warnings().into_values().collect();
        warnings.extend(config.policies.unmatched(&topics).filter(|_| self.topic.is_none()));
        if common.json {
            output::print(serde_json::json!({ "topics": explained, "warnings": warnings }))?;
            return Ok(Verdict::Clean);
        }
        if self.topic.is_some() {
            explained.iter().try_for_each(|topic| output::print(in_full(topic)))?;
        } else {
            let columns = ["TOPIC", "RULE", "ENABLED", "STORE", "COMPRESSION", "KEY", "RETENTION", "RETAINED BY"];
            output::print(output::table(columns, explained.iter().map(in_brief)))?;
        }
        for warning in warnings.iter().chain(explained.iter().flat_map(|topic| &topic.warnings)) {
            output::note(format_args!("warning: {warning}"));
        }
        Ok(Verdict::Clean)
    }
}

async fn origins(node: &Node, topic: &Topic) -> Result<BTreeSet<Origin>> {
    Ok(node
        .index
        .topics_named(topic)
        .await?
        .iter()
        .flat_map(|topic| topic.segments())
        .map(|entry| entry.origin)
        .collect())
}

fn explain(policies: &Policies, topic: &Topic, origins: BTreeSet<Origin>) -> Explanation {
    let name = |rule: &Rule| RuleName { r#match: rule.pattern.as_str().into(), line: rule.line };
    let (mut matches, policy) = (policies.matching(topic).map(name), policies.of(topic));
    let owner = match (origins.contains(&Origin::Plugin), origins.len()) {
        (_, 0) => None,
        (true, 1) => Some(Owner::Kafka),
        (true, _) => Some(Owner::Both),
        (false, _) => Some(Owner::Coldlog),
    };
    let mut warnings = Vec::new();
    if policy.retention.is_set() && origins.contains(&Origin::Plugin) {
        warnings.push(format!(
            "{topic}: retention has no effect on what Kafka tiers; set retention.ms or retention.bytes on the topic"
        ));
    }
    if policy.keep_local.is_set() && !origins.is_empty() && !origins.contains(&Origin::Api) {
        warnings.push(format!(
            "{topic}: keep_local has no effect unless a broker calls Tiering; in Kafka, set local.retention.ms"
        ));
    }
    let ms = |age: Duration| age.as_millis() as u64;
    Explanation {
        topic: topic.to_string(),
        rule: matches.next(),
        also_matches: matches.collect(),
        enabled: policy.enabled,
        store: policy.store,
        compression: if policy.zstd { "zstd" } else { "none" },
        encryption_key: policy.encryption_key,
        retention_ms: policy.retention.age.map(ms),
        retention_bytes: policy.retention.bytes,
        keep_local_ms: policy.keep_local.age.map(ms),
        keep_local_bytes: policy.keep_local.bytes,
        keep_deleted_ms: policy.keep_deleted.map_or(0, ms),
        retention_owner: owner,
        warnings,
        limits: (policy.retention, policy.keep_local),
    }
}

fn in_brief(topic: &Explanation) -> [String; 8] {
    let owner = match topic.retention_owner {
        Some(Owner::Kafka) => "Kafka",
        Some(Owner::Coldlog) => "coldlog",
        Some(Owner::Both) => "both",
        None => "-",
    };
    [
        topic.topic.clone(),
        topic.rule.as_ref().map_or("defaults".into(), RuleName::to_string),
        if topic.enabled { "yes" } else { "no" }.into(),
        topic.store.clone(),
        topic.compression.into(),
        topic.encryption_key.clone().unwrap_or("none".into()),
        limit(topic.limits.0, "forever"),
        owner.into(),
    ]
}

fn in_full(topic: &Explanation) -> String {
    let [name, rule, enabled, store, compression, key, retention, _] = in_brief(topic);
    let losers: Vec<String> = topic.also_matches.iter().map(RuleName::to_string).collect();
    let why = match (&topic.rule, losers.is_empty()) {
        (None, _) => "as no rule matches".into(),
        (_, true) => "the only match".into(),
        (_, false) => format!("the first match, before {}", losers.join(" and ")),
    };
    let owner = match topic.retention_owner {
        Some(Owner::Kafka) => "Kafka, by the topic's retention.ms and retention.bytes",
        Some(Owner::Coldlog) => "coldlog, by this policy",
        Some(Owner::Both) => "Kafka for its own segments, and coldlog for those before them",
        None => "Kafka if its plugin tiers the topic, and otherwise coldlog",
    };
    let rows = [
        ("rule", format!("{rule}, {why}")),
        ("enabled", enabled),
        ("store", store),
        ("compression", compression),
        ("encryption key", key),
        ("retention", retention),
        ("retained by", owner.into()),
        ("keep local", limit(topic.limits.1, "nothing that is archived")),
        (
            "keep deleted",
            limit(
                Keep {
                    age: Some(Duration::from_millis(topic.keep_deleted_ms)).filter(|age| !age.is_zero()),
                    bytes: None,
                },
                "no",
            ),
        ),
    ];
    output::table(["topic", &name], rows.map(|(label, value)| [label.into(), value]))
}

fn limit(keep: Keep, unset: &str) -> String {
    let age = keep.age.map(|age| {
        let units = [("y", 366 * 86_400_000), ("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000)];
        let (unit, ms) = units.into_iter().find(|(_, ms)| age.as_millis() % ms == 0).unwrap_or(("ms", 1));
        format!("{}{unit}", age.as_millis() / ms)
    });
    let limits: Vec<String> =
        age.into_iter().chain(keep.bytes.map(|bytes| format!("{} a partition", ByteSize(bytes)))).collect();
    if limits.is_empty() { unset.into() } else { limits.join(" or ") }
}

impl std::fmt::Display for RuleName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} on line {}", self.r#match, self.line)
    }
}
