//! Checks that the configuration still has the stores and keys that the archive needs.

use std::{collections::BTreeMap, path::PathBuf};

use coldlog_common::error::{Context, Error, Kind, Result};
use coldlog_core::{config::Config, log_dir, node::Node};
use coldlog_format::{kafka::Topic, segment::Entry};
use futures::{StreamExt, stream};

use super::Finding;

const SUBJECT: &str = "archive";
const PARALLEL_TOPICS: usize = 8;

pub fn keys_and_rules(config: &Config) -> Vec<Finding> {
    const CONFIGURATION: &str = "configuration";
    let keys = &config.keys.0;
    let check_key =
        |(name, key)| match keys.iter().take_while(|(other, _)| *other != name).find(|(_, other)| *other == key) {
            Some((other, _)) => {
                let detail = format!("`{name}` has the same bytes as `{other}`");
                Finding::warning(
                    CONFIGURATION,
                    "key",
                    detail,
                    "to retire a key, make the next with `openssl rand -base64 32`",
                )
            }
            None => Finding::ok(CONFIGURATION, "key", format!("`{name}` is a 256-bit key")),
        };
    let rule = |warning| Finding::warning(CONFIGURATION, "rule", warning, "change, move or remove the rule");
    keys.iter().map(check_key).chain(config.policies.warnings().into_values().map(rule)).collect()
}

/// Whether a sidecar with this configuration and these log dirs would be allowed to write.
pub async fn admission(node: &Node, log_dirs: &[PathBuf]) -> Finding {
    let check = async {
        let facts = node.archive.facts().await?;
        facts.check(&node.archive.setup(), log_dir::cluster_of(log_dirs)?.as_ref())?;
        Result::<_>::Ok(facts.owner().cloned())
    };
    match check.await {
        Ok(Some(owner)) => Finding::ok(SUBJECT, "writable", format!("Kafka cluster {owner} owns it")),
        Ok(None) => Finding::ok(SUBJECT, "writable", "no cluster has claimed it yet"),
        Err(error) => {
            Finding::failed(SUBJECT, "writable", &error, "nothing can write with these flags until that is mended")
        }
    }
}

pub async fn check(node: &Node) -> Vec<Finding> {
    // A run-time change can be what encrypts a topic, and `status` reports one that cannot be read.
    let _the_file_alone_then_counts = node.control.refresh().await;
    if let Err(error) = node.archive.check_distinct(&node.archive.setup()).await {
        return vec![Finding::failed(SUBJECT, "stores", &error, "see docs/stores.md, on moving a whole store")];
    }
    let topics = match node.index.topic_names().await {
        Ok(topics) => topics,
        Err(error) => return vec![Finding::failed(SUBJECT, "index", &error, super::remedy::for_store("list", &error))],
    };
    let checks = stream::iter(&topics).map(|topic| async move { check_topic(node, topic).await.context(topic) });
    let mut opened = 0;
    let mut findings = Vec::new();
    let mut checks = checks.buffered(PARALLEL_TOPICS);
    let mut plaintexts = Vec::new();
    while let Some(checked) = checks.next().await {
        match checked {
            Ok((count, plaintext)) => {
                opened += count;
                let remedy = "`coldlog verify` lists the offsets; check that every sidecar has this configuration";
                plaintexts.extend(plaintext.map(|error| Finding::failed(SUBJECT, "encrypted", &error, remedy)));
            }
            Err(error) => {
                let remedy = match error.kind {
                    Kind::NotFound | Kind::DataLoss => "put the object back from a backup or the store's versions",
                    _ if error.is_transient() => "mend the store first",
                    _ => "give the configuration the store or key that this was written with",
                };
                findings.push(Finding::failed(SUBJECT, "readable", &error, remedy));
            }
        }
    }
    if findings.is_empty() {
        let detail =
            format!("{} topics; opened {opened} segments, each partition's first and last in each store", topics.len());
        findings.push(Finding::ok(SUBJECT, "readable", detail));
    }
    findings.extend(plaintexts);
    findings
}

/// Returns how many segments it opened, and an error for one that should be encrypted and is not.
async fn check_topic(node: &Node, name: &Topic) -> Result<(usize, Option<Error>)> {
    let mut opened = 0;
    let mut plaintext = None;
    for (partition, view) in node.index.topics_named(name).await?.iter().flat_map(|topic| &topic.partitions) {
        let mut ends: BTreeMap<_, [&Entry; 2]> = BTreeMap::new();
        view.live().for_each(|entry| ends.entry(entry.store).or_insert([entry; 2])[1] = entry);
        let mut sample: Vec<&Entry> = ends.into_values().flatten().collect();
        sample.dedup();
        for entry in sample {
            let envelope = node.archive.envelope(&partition.id, entry).await?;
            plaintext = plaintext.or(node.archive.check_encrypted(name, &envelope).context(&partition.id).err());
            envelope.open(&partition.id, &node.archive.setup().keys)?;
            opened += 1;
        }
    }
    Ok((opened, plaintext))
}
