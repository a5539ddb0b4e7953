//! `coldlog policy [TOPIC]`, which shows the policy that each topic gets, and where it comes from.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use bytesize::ByteSize;
use coldlog_common::error::Result;
use coldlog_core::{
    cluster::{Heartbeat, StatusObject},
    config::Config,
    control::Target,
    index::{Archive, Index},
    node::Node,
    policy::{RetentionLimits, Rule},
};
use coldlog_format::{kafka::Topic, segment::Origin};
use futures::{StreamExt, stream};
use serde::Serialize;

use crate::{
    cli::{CommandOutcome, GlobalOptions, output},
    format,
};

const PARALLEL_TOPICS: usize = 8;

/// One topic's effective policy. Its fields are the JSON output.
#[derive(Serialize)]
struct Explanation {
    topic: String,
    /// The first rule that matches, or `None` if the defaults apply.
    rule: Option<RuleReference>,
    /// The later rules that also match, and so have no effect.
    also_matches: Vec<RuleReference>,
    enabled: bool,
    store: String,
    compression: &'static str,
    encryption_key: Option<String>,
    index_keys: bool,
    index_headers: BTreeSet<String>,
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
    /// The keys that `policy set` has overridden, each with the pattern of its override.
    overridden: BTreeMap<String, String>,
    /// The system that deletes the topic's archived segments. It is `None` if nothing is archived yet, or if the
    /// archive cannot be read.
    retention_owner: Option<RetentionOwner>,
    warnings: Vec<String>,
    #[serde(skip)]
    retention: RetentionLimits,
    #[serde(skip)]
    keep_local: RetentionLimits,
}

#[derive(Serialize)]
struct OverrideRow<'a> {
    target: Target,
    r#match: &'a str,
    key: &'a str,
    value: &'a str,
}

#[derive(Serialize)]
struct RuleReference {
    r#match: String,
    line: usize,
}

/// The system that decides when a topic's archived segments are deleted.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum RetentionOwner {
    Kafka,
    Coldlog,
    Both,
}

pub async fn run(topic: Option<Topic>, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
    let node = Node::open(config, None).await?;
    // The rules can be explained without an archive, for example before `init`.
    let warn_unreadable = |error| output::print_note(format_args!("warning: cannot read the archive: {error}"));
    let control_state = node.control.refresh().await.map_err(warn_unreadable).unwrap_or_default();
    let overrides = [Target::Topics, Target::Sidecars].into_iter().flat_map(|target| {
        control_state.overrides(target).iter().map(move |setting| OverrideRow {
            target,
            r#match: setting.pattern.as_str(),
            key: &setting.key,
            value: &setting.value,
        })
    });
    let overrides: Vec<OverrideRow> = overrides.collect();
    let topics = match &topic {
        Some(topic) => vec![topic.clone()],
        None => node.index.current_topic_names().await.map_err(warn_unreadable).unwrap_or_default(),
    };
    let on_brokers = topics_on_brokers(&node.archive).await.ok();
    let explain = async |topic: &Topic| {
        let origins = segment_origins(&node.index, topic).await.map_err(warn_unreadable).ok();
        let is_unknown = origins.as_ref().is_some_and(BTreeSet::is_empty)
            && on_brokers.as_ref().is_some_and(|names| !names.contains(topic.as_str()));
        let mut explanation = explain(&node.archive, topic, origins.unwrap_or_default());
        explanation.warnings.extend(is_unknown.then(|| {
            format!("{topic}: neither the archive nor any sidecar has this topic; check its spelling unless it is yet to be created")
        }));
        explanation
    };
    let explained: Vec<Explanation> = stream::iter(&topics).map(explain).buffered(PARALLEL_TOPICS).collect().await;
    let mut warnings: Vec<String> = config.policies.warnings().into_values().collect();
    warnings.extend(config.policies.unmatched(&topics).filter(|_| topic.is_none()));
    if common.json {
        output::print(serde_json::json!({ "topics": explained, "overrides": overrides, "warnings": warnings }))?;
        return Ok(CommandOutcome::Success);
    }
    if topic.is_some() {
        explained.iter().try_for_each(|topic| output::print(detail_table(topic)))?;
    } else {
        let columns = ["TOPIC", "RULE", "ENABLED", "STORE", "COMPRESSION", "KEY", "RETENTION", "RETAINED BY"];
        output::print(output::table(columns, explained.iter().map(summary_row)))?;
        if !overrides.is_empty() {
            let row = |setting: &OverrideRow| {
                let target = if setting.target == Target::Topics { "topics" } else { "sidecars" };
                [target, setting.r#match, setting.key, setting.value].map(String::from)
            };
            output::print(format_args!(
                "\n{}",
                output::table(["OVERRIDE OF", "MATCH", "KEY", "VALUE"], overrides.iter().map(row))
            ))?;
        }
    }
    for warning in warnings.iter().chain(explained.iter().flat_map(|topic| &topic.warnings)) {
        output::print_note(format_args!("warning: {warning}"));
    }
    Ok(CommandOutcome::Success)
}

/// Returns the names of the topics in the sidecars' heartbeats.
async fn topics_on_brokers(archive: &Archive) -> Result<BTreeSet<String>> {
    Ok(Heartbeat::read_all(archive)
        .await?
        .into_values()
        .flatten()
        .flat_map(|heartbeat| heartbeat.topics.into_keys())
        .collect())
}

/// Returns the origins of a topic's segments: the plugin, the Tiering API or `coldlog tier`.
async fn segment_origins(index: &Index, topic: &Topic) -> Result<BTreeSet<Origin>> {
    Ok(index.topics_named(topic).await?.iter().flat_map(|topic| topic.segments()).map(|entry| entry.origin).collect())
}

fn explain(archive: &Archive, topic: &Topic, origins: BTreeSet<Origin>) -> Explanation {
    let name = |rule: &Rule| RuleReference { r#match: rule.pattern.as_str().into(), line: rule.line };
    let setup = archive.setup.current();
    let overrides = archive.setup.overrides();
    let mut matches = setup.policies.matching(topic).map(name);
    let policy = archive.setup.policy(topic);
    let owner = match (origins.contains(&Origin::Plugin), origins.len()) {
        (_, 0) => None,
        (true, 1) => Some(RetentionOwner::Kafka),
        (true, _) => Some(RetentionOwner::Both),
        (false, _) => Some(RetentionOwner::Coldlog),
    };
    let mut warnings = Vec::new();
    if policy.retention.is_set() && origins.contains(&Origin::Plugin) {
        warnings.push(format!(
            "{topic}: retention has no effect on segments that Kafka tiers; set retention.ms or retention.bytes on the topic"
        ));
    }
    if policy.keep_local.is_set() && !origins.is_empty() && !origins.contains(&Origin::Api) {
        warnings.push(format!(
            "{topic}: keep_local has no effect unless a broker uses the Tiering API; in Kafka, set local.retention.ms"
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
        index_keys: policy.indexed.keys,
        index_headers: policy.indexed.headers,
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
            .effective_for(topic.as_str())
            .into_iter()
            .map(|(key, setting)| (key.into(), setting.pattern.as_str().into()))
            .collect(),
        retention_owner: owner,
        warnings,
        retention: policy.retention,
        keep_local: policy.keep_local,
    }
}

fn summary_row(topic: &Explanation) -> [String; 8] {
    let owner = match topic.retention_owner {
        Some(RetentionOwner::Kafka) => "Kafka",
        Some(RetentionOwner::Coldlog) => "coldlog",
        Some(RetentionOwner::Both) => "both",
        None => "-",
    };
    [
        topic.topic.clone(),
        topic.rule.as_ref().map_or("defaults".into(), RuleReference::to_string),
        if topic.enabled { "yes" } else { "no" }.into(),
        topic.store.clone(),
        topic.compression.into(),
        topic.encryption_key.clone().unwrap_or("none".into()),
        match topic.retention_owner {
            // The policy's retention does not apply, and "forever" would suggest that Kafka deletes nothing.
            Some(RetentionOwner::Kafka) => "set in Kafka".into(),
            Some(RetentionOwner::Coldlog) => format_retention(topic.retention, "forever"),
            _ => format!("{}, except for what Kafka tiers", format_retention(topic.retention, "forever")),
        },
        owner.into(),
    ]
}

fn detail_table(topic: &Explanation) -> String {
    let [name, rule, enabled, store, compression, key, retention, _] = summary_row(topic);
    let later_matches: Vec<String> = topic.also_matches.iter().map(RuleReference::to_string).collect();
    let reason = match (&topic.rule, later_matches.is_empty()) {
        (None, _) => "because no rule matches".into(),
        (_, true) => "the only match".into(),
        (_, false) => format!("the first match, before {}", later_matches.join(" and ")),
    };
    let owner = match topic.retention_owner {
        Some(RetentionOwner::Kafka) => "Kafka, according to the topic's retention.ms and retention.bytes",
        Some(RetentionOwner::Coldlog) => "coldlog, according to this policy",
        Some(RetentionOwner::Both) => "Kafka for the segments that it tiered, and coldlog for the earlier ones",
        None => "Kafka if its plugin tiers the topic, and otherwise coldlog",
    };
    let overridden: Vec<String> =
        topic.overridden.iter().map(|(key, pattern)| format!("{key}, for {pattern:?}")).collect();
    let rates = |all, each| format!("{}; per partition: {}", format::rate_limit(all), format::rate_limit(each));
    let either = |limits: [Option<String>; 2], unset: &str| {
        limits.into_iter().flatten().reduce(|a, b| format!("{a} or {b}")).unwrap_or(unset.into())
    };
    let records = (topic.mirror_record_rate > 0).then(|| format!("{} records/s", topic.mirror_record_rate));
    let backlog = topic.mirror_skip_after_offsets.map(|offsets| format!("{offsets} offsets"));
    let headers = topic.index_headers.iter().map(|name| format!("header {name}"));
    let indexed = topic.index_keys.then(|| "keys".to_owned()).into_iter().chain(headers);
    let rows = [
        ("rule", format!("{rule}, {reason}")),
        ("overridden", if overridden.is_empty() { "nothing".into() } else { overridden.join("; ") }),
        ("enabled", enabled),
        ("store", store),
        ("compression", compression),
        ("encryption key", key),
        ("indexed", indexed.reduce(|all, next| format!("{all}, {next}")).unwrap_or("nothing".into())),
        ("retention", retention),
        ("retained by", owner.into()),
        ("keep local", format_retention(topic.keep_local, "not set (Kafka uses local.retention.ms instead)")),
        (
            "keep deleted",
            format_retention(
                RetentionLimits {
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
        (
            "mirror limit",
            either([(topic.mirror_rate > 0).then(|| format::rate_limit(topic.mirror_rate)), records], "none"),
        ),
        ("mirror skip after", either([backlog, topic.mirror_skip_after_ms.map(format::duration)], "never")),
    ];
    output::table(["topic", &name], rows.map(|(label, value)| [label.into(), value]))
}

/// Formats the age and size limits, or returns `unset` if there are none.
fn format_retention(keep: RetentionLimits, unset: &str) -> String {
    let age = keep.age.map(|age| {
        let units = [("y", 366 * 86_400_000), ("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000)];
        let (unit, ms) = units.into_iter().find(|(_, ms)| age.as_millis() % ms == 0).unwrap_or(("ms", 1));
        format!("{}{unit}", age.as_millis() / ms)
    });
    let limits: Vec<String> =
        age.into_iter().chain(keep.bytes.map(|bytes| format!("{} per partition", ByteSize(bytes)))).collect();
    if limits.is_empty() { unset.into() } else { limits.join(" or ") }
}

impl std::fmt::Display for RuleReference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} on line {}", self.r#match, self.line)
    }
}
