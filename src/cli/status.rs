//! `coldlog status`, which shows the state of the cluster, and `coldlog forget`, which removes a process from it.

use clap::Args;
use coldlog_api::v1;
use coldlog_common::error::{Result, bail};
use coldlog_core::{admin::forget_process, config::Config};
use coldlog_format::kafka::Topic;

use super::{CommandOutcome, GlobalOptions, open_existing, output};
use crate::format;

#[derive(Args)]
pub struct Status {
    /// Show only this topic, and list its partitions [default: every topic]
    #[arg(value_parser = Topic::new)]
    topic: Option<Topic>,
}

#[derive(Args)]
pub struct Forget {
    /// The name of the stopped sidecar, mirror or backup, as `coldlog status` shows it
    #[arg(value_name = "NAME")]
    name: String,
}

impl Status {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        let mut cluster = open_existing(config).await?.status().collect(None).await;
        if let Some(name) = &self.topic {
            cluster.topics.retain(|topic| topic.topic == name.as_str());
            if cluster.topics.is_empty() && cluster.problems.is_empty() {
                bail!(NotFound, "topic {name} is neither in the archive nor in any sidecar's log dirs");
            }
        }
        output::print_result(common.json, &cluster, |cluster| describe(cluster, self.topic.is_some()))?;
        Ok(if cluster.problems.is_empty() { CommandOutcome::Success } else { CommandOutcome::ProblemsFound })
    }
}

impl Forget {
    pub async fn run(self, common: &GlobalOptions, config: &Config) -> Result<CommandOutcome> {
        forget_process(&open_existing(config).await?.archive, &self.name).await?;
        let text = format!("Forgot {}.", self.name);
        output::print_result(common.json, &serde_json::json!({ "forgotten": self.name }), |_| text)
            .map(|()| CommandOutcome::Success)
    }
}

/// A sidecar, a store or a topic, as one row of a table of figures.
struct FigureRow<'a> {
    name: &'a str,
    state: String,
    figures: Option<&'a v1::Figures>,
}

fn describe(cluster: &v1::Cluster, with_partitions: bool) -> String {
    let now_ms = cluster.at_ms;
    let sidecars = cluster.sidecars.iter().map(|sidecar| FigureRow {
        name: &sidecar.name,
        state: format::sidecar_state(sidecar),
        figures: sidecar.figures.as_ref(),
    });
    let stores = cluster.stores.iter().map(|store| FigureRow {
        name: &store.name,
        state: format::store_state(store),
        figures: store.figures.as_ref(),
    });
    let topics = cluster.topics.iter().map(|topic| FigureRow {
        name: &topic.topic,
        state: topic.state.clone(),
        figures: topic.figures.as_ref(),
    });
    let mut parts = vec![format::cluster_at_risk(cluster)];
    parts.extend((!cluster.topics.is_empty()).then(|| at_risk_table(&cluster.topics)));
    let mut errors = Vec::new();
    let tables: [(_, Vec<_>); 3] =
        [("sidecar", sidecars.collect()), ("store", stores.collect()), ("topic", topics.collect())];
    for (kind, rows) in tables {
        parts.push(if rows.is_empty() { format!("No {kind} is known.") } else { figure_table(kind, &rows, now_ms) });
        for FigureRow { name, figures, .. } in rows {
            errors.extend(
                format::last_error(figures, now_ms).map(|error| format!("Last error of {kind} {name}, {error}")),
            );
        }
        if kind == "sidecar" && !cluster.sidecars.is_empty() {
            parts.push(sidecar_details(&cluster.sidecars, now_ms));
        }
    }
    if with_partitions {
        parts.extend(cluster.topics.iter().map(partition_table));
    }
    if !cluster.backups.is_empty() {
        let columns = ["BACKUP", "STATE", ">PARTITIONS", ">MISSED OFFSETS", ">LAST CHECKPOINT"];
        parts.push(output::table(columns, format::backups(cluster)));
    }
    if !cluster.mirrors.is_empty() {
        let columns = ["MIRROR", "TABLE", "STATE", ">LAG OFFSETS", ">LAG TIME", ">LAST COMMIT"];
        parts.push(output::table(columns, format::mirrored_tables(cluster)));
    }
    let pauses = format::pauses(cluster).collect();
    let problems = cluster.problems.iter().map(|problem| format!("Problem: {problem}")).collect();
    let unknowns = cluster.unknown_reasons.clone();
    parts.extend(
        [unknowns, errors, pauses, problems]
            .into_iter()
            .filter(|lines| !lines.is_empty())
            .map(|lines| lines.join("\n")),
    );
    parts.join("\n\n")
}

fn at_risk_table(topics: &[v1::TopicStatus]) -> String {
    let row = |topic: &v1::TopicStatus| {
        let [bytes, records, oldest] = format::at_risk(topic.at_risk);
        let stored =
            format::or_unknown(topic.figures.as_ref().and_then(|figures| figures.archived_bytes), format::bytes);
        [
            topic.topic.clone(),
            topic.state.clone(),
            bytes,
            records,
            oldest,
            stored,
            format::money(topic.monthly_storage_cost),
        ]
    };
    let [bytes, records, oldest] = &format::AT_RISK_HEADINGS.map(|heading| format!(">{}", heading.to_uppercase()));
    output::table(["TOPIC", "STATE", bytes, records, oldest, ">STORED", ">MONTHLY COST"], topics.iter().map(row))
}

fn figure_table(kind: &str, rows: &[FigureRow], now_ms: i64) -> String {
    let cells = |row: &FigureRow| {
        let [archived, lag, lag_offsets, lag_time, last_upload, cache_hits] = format::figures(row.figures, now_ms);
        [row.name.into(), row.state.clone(), archived, lag, lag_offsets, lag_time, last_upload, cache_hits]
    };
    let [archived, lag, lag_offsets, lag_time, last_upload, cache_hits] =
        &format::FIGURE_HEADINGS.map(|heading| format!(">{}", heading.to_uppercase()));
    let kind = kind.to_uppercase();
    output::table(
        [&kind, "STATE", archived, lag, lag_offsets, lag_time, last_upload, cache_hits],
        rows.iter().map(cells),
    )
}

fn sidecar_details(sidecars: &[v1::SidecarStatus], now_ms: i64) -> String {
    let row = |sidecar: &v1::SidecarStatus| {
        let format::DiskCells { free, full_in } = format::fullest_disk(&sidecar.disks);
        let seen = format::age(sidecar.seen_ms, now_ms);
        let upload = format::rate_limit(sidecar.upload_rate);
        let download = format::rate_limit(sidecar.download_rate);
        let running = format::or_unknown(sidecar.running_uploads, |running| running.to_string());
        [sidecar.name.clone(), sidecar.version.clone(), seen, running, upload, download, free, full_in]
    };
    let columns = [
        "SIDECAR",
        "VERSION",
        ">SEEN",
        ">RUNNING UPLOADS",
        ">UPLOAD LIMIT",
        ">DOWNLOAD LIMIT",
        ">DISK FREE",
        ">FULL IN",
    ];
    output::table(columns, sidecars.iter().map(row))
}

fn partition_table(topic: &v1::TopicStatus) -> String {
    let offsets = |range: v1::OffsetRange| match range.start < range.end {
        true => format!("{} to {}", range.start, range.end - 1),
        false => "none".into(),
    };
    let is_listed = topic.figures.as_ref().is_some_and(|figures| figures.archived_bytes.is_some());
    let row = |partition: &v1::PartitionStatus| {
        let archived = partition.archived.or(is_listed.then(v1::OffsetRange::default));
        [
            format!("{}-{}", topic.topic, partition.partition),
            partition.state.clone(),
            format::or_unknown(archived, offsets),
            format::or_unknown(archived, |_| partition.gaps.len().to_string()),
            format::or_unknown(partition.local, offsets),
            format::or_unknown(partition.at_risk, |at_risk| at_risk.offsets.to_string()),
            format::or_unknown(partition.lag, |lag| format::bytes(lag.bytes)),
            format::or_unknown(partition.lag, |lag| lag.offsets.to_string()),
            format::or_unknown(partition.lag, |lag| format::duration(lag.age_ms)),
        ]
    };
    let columns = [
        "PARTITION",
        "STATE",
        "ARCHIVED OFFSETS",
        ">GAPS",
        "LOCAL OFFSETS",
        ">RECORDS AT RISK",
        ">LAG",
        ">LAG OFFSETS",
        ">LAG TIME",
    ];
    let quota =
        topic.quota_bytes.map(|quota| format!("\nThe topic's quota is {}.", format::bytes(quota))).unwrap_or_default();
    output::table(columns, topic.partitions.iter().map(row)) + &quota
}
