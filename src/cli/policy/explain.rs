//! `coldlog policy [TOPIC]`.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use bytesize::ByteSize;
use coldlog_common::error::Result;
use coldlog_core::{
    cluster::words,
    config::Config,
    control::Target,
    index::Archive,
    node::Node,
    policy::{Keep, Rule},
};
use coldlog_format::{kafka::Topic, segment::Origin};
use futures::{StreamExt, stream};
use serde::Serialize;

use crate::cli::{Common, Verdict, output};

const PARALLEL_TOPICS: usize = 8;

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
    upload_rate: u64,
    download_rate: u64,
    partition_upload_rate: u64,
    partition_download_rate: u64,
    quota_bytes: Option<u64>,
    over_quota: &'static str,
    mirror_rate: u64,
    mirror_record_rate: u64,
    mirror_skip_after_offsets: Option<u64>,
    mirror_skip_after_ms: Option<u64>,
    /// The keys that `policy set` has overridden, each with the match that it was given.
    overridden: BTreeMap<String, String>,
    /// None until something is archived, or if the archive cannot be read.
    retention_owner: Option<Owner>,
    warnings: Vec<String>,
    #[serde(skip)]
    limits: (Keep, Keep),
}

#[derive(Serialize)]
struct Override<'a> {
    target: Target,
    r#match: &'a str,
    key: &'a str,
    value: &'a str,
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

pub async fn run(topic: Option<Topic>, common: &Common, config: &Config) -> Result<Verdict> {
    let node = Node::open(config, None).await?;
    // The rules can be explained with no archive, as before `init`.
    let cannot_read = |error| output::note(format_args!("warning: cannot read the archive: {error}"));
    let changes = node.control.refresh().await.map_err(cannot_read).unwrap_or_default();
    let overrides = [Target::Topics, Target::Sidecars].into_iter().flat_map(|target| {
        changes.overrides(target).iter().map(move |set| Override {
            target,
            r#match: set.pattern.as_str(),
            key: &set.key,
            value: &set.value,
        })
    });
    let overrides: Vec<Override> = overrides.collect();
    let topics = match &topic {
        Some(topic) => vec![topic.clone()],
        None => node.index.current_topic_names().await.map_err(cannot_read).unwrap_or_default(),
    };
    let explain = async |topic| {
        explain(&node.archive, topic, origins(&node, topic).await.map_err(cannot_read).unwrap_or_default())
    };
    let explained: Vec<Explanation> = stream::iter(&topics).map(explain).buffered(PARALLEL_TOPICS).collect().await;
    let mut warnings: Vec<String> = config.policies.warnings().into_values().collect();
    warnings.extend(config.policies.unmatched(&topics).filter(|_| topic.is_none()));
    if common.json {
        output::print(serde_json::json!({ "topics": explained, "overrides": overrides, "warnings": warnings }))?;
        return Ok(Verdict::Clean);
    }
    if topic.is_some() {
        explained.iter().try_for_each(|topic| output::print(in_full(topic)))?;
    } else {
        let columns = ["TOPIC", "RULE", "ENABLED", "STORE", "COMPRESSION", "KEY", "RETENTION", "RETAINED BY"];
        output::print(output::table(columns, explained.iter().map(in_brief)))?;
        if !overrides.is_empty() {
            let row = |set: &Override| {
                let target = if set.target == Target::Topics { "topics" } else { "sidecars" };
                [target, set.r#match, set.key, set.value].map(String::from)
            };
            output::print(format_args!(
                "\n{}",
                output::table(["OVERRIDE OF", "MATCH", "KEY", "VALUE"], overrides.iter().map(row))
            ))?;
        }
    }
    for warning in warnings.iter().chain(explained.iter().flat_map(|topic| &topic.warnings)) {
        output::note(format_args!("warning: {warning}"));
    }
    Ok(Verdict::Clean)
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

fn explain(archive: &Archive, topic: &Topic, origins: BTreeSet<Origin>) -> Explanation {
    let name = |rule: &Rule| RuleName { r#match: rule.pattern.as_str().into(), line: rule.line };
    let setup = archive.setup();
    let overrides = archive.overrides();
    let mut matches = setup.policies.matching(topic).map(name);
    let policy = archive.policy(topic);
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
        upload_rate: policy.rates.upload,
        download_rate: policy.rates.download,
        partition_upload_rate: policy.partition_rates.upload,
        partition_download_rate: policy.partition_rates.download,
        quota_bytes: policy.quota,
        over_quota: if policy.pauses_over_quota { "pause" } else { "alert" },
        mirror_rate: policy.mirror.byte_rate,
        mirror_record_rate: policy.mirror.record_rate,
        mirror_skip_after_offsets: policy.mirror.skip_after_offsets,
        mirror_skip_after_ms: policy.mirror.skip_after_time.map(ms),
        overridden: overrides
            .of(topic.as_str())
            .into_iter()
            .map(|(key, set)| (key.into(), set.pattern.as_str().into()))
            .collect(),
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
    let overridden: Vec<String> =
        topic.overridden.iter().map(|(key, pattern)| format!("{key}, for {pattern:?}")).collect();
    let rates = |all, each| format!("{}; a partition, {}", words::limit(all), words::limit(each));
    let either = |limits: [Option<String>; 2], unset: &str| {
        limits.into_iter().flatten().reduce(|a, b| format!("{a} or {b}")).unwrap_or(unset.into())
    };
    let records = (topic.mirror_record_rate > 0).then(|| format!("{} records/s", topic.mirror_record_rate));
    let backlog = topic.mirror_skip_after_offsets.map(|offsets| format!("{offsets} offsets"));
    let rows = [
        ("rule", format!("{rule}, {why}")),
        ("overridden", if overridden.is_empty() { "nothing".into() } else { overridden.join("; ") }),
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
        ("upload limit", rates(topic.upload_rate, topic.partition_upload_rate)),
        ("download limit", rates(topic.download_rate, topic.partition_download_rate)),
        (
            "quota",
            topic.quota_bytes.map_or("none".into(), |quota| format!("{}, then {}", ByteSize(quota), topic.over_quota)),
        ),
        ("mirror limit", either([(topic.mirror_rate > 0).then(|| words::limit(topic.mirror_rate)), records], "none")),
        ("mirror skips past", either([backlog, topic.mirror_skip_after_ms.map(words::span)], "nothing")),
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
