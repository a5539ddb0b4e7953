//! `coldlog status` and `coldlog forget`.

use clap::Args;
use coldlog_api::v1;
use coldlog_common::error::{Result, bail};
use coldlog_core::{
    cluster::{operate, status, words},
    config::Config,
};
use coldlog_format::kafka::Topic;

use super::{Common, Verdict, open_existing, output};

#[derive(Args)]
pub struct Status {
    /// Show this topic alone, with its partitions
    #[arg(value_parser = Topic::new)]
    topic: Option<Topic>,
}

#[derive(Args)]
pub struct Forget {
    /// A sidecar or a mirror, as `status` names it
    #[arg(value_name = "NAME")]
    sidecar: String,
}

impl Status {
    pub async fn run(self, common: &Common, config: &Config) -> Result<Verdict> {
        let mut cluster = status::cluster(&open_existing(config).await?, None).await;
        if let Some(name) = &self.topic {
            cluster.topics.retain(|topic| topic.topic == name.as_str());
            if cluster.topics.is_empty() && cluster.problems.is_empty() {
                bail!(NotFound, "neither the archive nor any sidecar's log dirs have a topic {name}");
            }
        }
        output::show(common.json, &cluster, |cluster| describe(cluster, self.topic.is_some()))?;
        Ok(if cluster.problems.is_empty() { Verdict::Clean } else { Verdict::Findings })
    }
}

impl Forget {
    pub async fn run(self, common: &Common, config: &Config) -> Result<Verdict> {
        operate::forget(&open_existing(config).await?, &self.sidecar).await?;
        let text = format!("Forgot {}.", self.sidecar);
        output::show(common.json, &serde_json::json!({ "forgotten": self.sidecar }), |_| text).map(|()| Verdict::Clean)
    }
}

fn describe(cluster: &v1::Cluster, with_partitions: bool) -> String {
    let now_ms = cluster.at_ms;
    let mut parts = Vec::new();
    let sidecars =
        cluster.sidecars.iter().map(|sidecar| (&sidecar.name, words::sidecar_state(sidecar), &sidecar.figures));
    let stores = cluster.stores.iter().map(|store| (&store.name, words::store_state(store), &store.figures));
    let topics = cluster.topics.iter().map(|topic| (&topic.topic, topic.state.clone(), &topic.figures));
    let kinds: [(_, Vec<_>); 3] =
        [("SIDECAR", sidecars.collect()), ("STORE", stores.collect()), ("TOPIC", topics.collect())];
    let mut errors = Vec::new();
    for (kind, rows) in kinds {
        let headings = words::FIGURES.map(|heading| format!(">{}", heading.to_uppercase()));
        let row = |(name, state, figures): &(&String, String, &Option<v1::Figures>)| {
            let [a, b, c, d, e, f] = words::figures(figures.as_ref(), now_ms);
            [name.to_string(), state.clone(), a, b, c, d, e, f]
        };
        let [a, b, c, d, e, f] = headings.each_ref().map(String::as_str);
        parts.push(match rows.is_empty() {
            true => format!("No {} is known.", kind.to_lowercase()),
            false => output::table([kind, "STATE", a, b, c, d, e, f], rows.iter().map(row)),
        });
        for (name, _, figures) in rows {
            let error = words::last_error(figures.as_ref(), now_ms);
            errors.extend(error.map(|error| format!("Last error of {} {name}, {error}", kind.to_lowercase())));
        }
        if kind == "SIDECAR" && !cluster.sidecars.is_empty() {
            parts.push(machines(&cluster.sidecars, now_ms));
        }
    }
    if with_partitions {
        parts.extend(cluster.topics.iter().map(partitions));
    }
    if !cluster.mirrors.is_empty() {
        let columns = ["MIRROR", "TABLE", "STATE", ">LAG OFFSETS", ">LAG TIME", ">LAST COMMIT"];
        parts.push(output::table(columns, words::mirrored_tables(cluster)));
    }
    let pauses = words::pauses(cluster).collect();
    let problems = cluster.problems.iter().map(|problem| format!("Problem: {problem}")).collect();
    parts
        .extend([errors, pauses, problems].into_iter().filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n")));
    parts.join("\n\n")
}

fn machines(sidecars: &[v1::SidecarStatus], now_ms: i64) -> String {
    let row = |sidecar: &v1::SidecarStatus| {
        let [free, full_in] = words::disk(&sidecar.disks);
        let seen = words::ago(sidecar.seen_ms, now_ms);
        let [upload, download] = [sidecar.upload_rate, sidecar.download_rate].map(words::limit);
        let running = words::known(sidecar.running_uploads, |running| running.to_string());
        [sidecar.name.clone(), sidecar.version.clone(), seen, running, upload, download, free, full_in]
    };
    let columns =
        ["SIDECAR", "VERSION", ">SEEN", ">UPLOADS", ">UPLOAD LIMIT", ">DOWNLOAD LIMIT", ">DISK FREE", ">FULL IN"];
    output::table(columns, sidecars.iter().map(row))
}

fn partitions(topic: &v1::TopicStatus) -> String {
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
            words::known(archived, offsets),
            words::known(archived, |_| partition.gaps.len().to_string()),
            words::known(partition.local, offsets),
            words::known(partition.lag, |lag| words::bytes(lag.bytes)),
            words::known(partition.lag, |lag| lag.offsets.to_string()),
            words::known(partition.lag, |lag| words::span(lag.age_ms)),
        ]
    };
    let columns = ["PARTITION", "STATE", "ARCHIVED", ">GAPS", "LOCAL", ">LAG", ">LAG OFFSETS", ">LAG TIME"];
    let quota = topic.quota_bytes.map(|quota| format!("\nIts quota is {}.", words::bytes(quota))).unwrap_or_default();
    output::table(columns, topic.partitions.iter().map(row)) + &quota
}
