//! Checks that the configuration still has the stores and keys that the archive needs.

use std::{collections::BTreeMap, path::PathBuf};

use coldlog_common::error::{Context, Error, Kind, Result};
use coldlog_core::{config::Config, log_dir, node::Node};
use coldlog_format::{
    kafka::{PartitionId, Topic},
    segment::Entry,
};
use futures::{StreamExt, TryStreamExt, stream};

use super::Finding;

const SUBJECT: &str = "archive";
const PARALLEL_TOPICS: usize = 8;
const PARALLEL_SEGMENTS: usize = 8;

/// Warns about encryption keys that are duplicates, and repeats the warnings about the policy rules.
pub fn check_keys_and_rules(config: &Config) -> Vec<Finding> {
    const CONFIGURATION: &str = "configuration";
    let keys = &config.keys.0;
    let check_key = |(name, key)| {
        let mut earlier_keys = keys.iter().take_while(|(other, _)| *other != name);
        match earlier_keys.find(|(_, other)| *other == key) {
            Some((other, _)) => {
                let detail = format!("`{name}` has the same bytes as `{other}`");
                let remedy = "to rotate a key, generate a new one with `openssl rand -base64 32`";
                Finding::warning(CONFIGURATION, "key", detail, remedy)
            }
            None => Finding::ok(CONFIGURATION, "key", format!("`{name}` is a 256-bit key")),
        }
    };
    let rule = |warning| Finding::warning(CONFIGURATION, "rule", warning, "change, move or remove the rule");
    keys.iter().map(check_key).chain(config.policies.warnings().into_values().map(rule)).collect()
}

/// Checks that a sidecar with this configuration and these log directories would be allowed to write to the archive.
pub async fn check_writable(node: &Node, log_dirs: &[PathBuf]) -> Finding {
    let check = async {
        let facts = node.archive.admission.list_facts().await?;
        facts.check(&node.archive.setup.current(), log_dir::cluster_of(log_dirs)?.as_ref())?;
        Result::<_>::Ok(facts.owner().cloned())
    };
    match check.await {
        Ok(Some(owner)) => Finding::ok(SUBJECT, "writable", format!("Kafka cluster {owner} owns the archive")),
        Ok(None) => Finding::ok(SUBJECT, "writable", "no Kafka cluster owns the archive yet"),
        Err(error) => Finding::failed(
            SUBJECT,
            "writable",
            &error,
            "fix this error first; a sidecar with these flags cannot write to the archive",
        ),
    }
}

/// Checks that a sample of each topic's segments can be opened, and is encrypted if the topic's policy requires it.
pub async fn check_readable(node: &Node) -> Vec<Finding> {
    // A control command can turn on encryption for a topic. If the commands cannot be read, only the configuration file
    // applies here, and `coldlog status` reports the problem.
    let _ignored = node.control.refresh().await;
    if let Err(error) = node.archive.stores.check_distinct(&node.archive.setup.current()).await {
        return vec![Finding::failed(
            SUBJECT,
            "stores",
            &error,
            "see docs/guides/maintenance.md for how to move a whole store",
        )];
    }
    let topics = match node.index.topic_names().await {
        Ok(topics) => topics,
        Err(error) => return vec![Finding::failed(SUBJECT, "index", &error, super::remedy::for_store("list", &error))],
    };
    let checks = stream::iter(&topics).map(|topic| async move { check_topic(node, topic).await.context(topic) });
    let mut opened = 0;
    let mut findings = Vec::new();
    let mut checks = checks.buffered(PARALLEL_TOPICS);
    let mut plaintext_findings = Vec::new();
    while let Some(checked) = checks.next().await {
        match checked {
            Ok((count, plaintext)) => {
                opened += count;
                let remedy =
                    "run `coldlog verify` to list the offsets, and check that every sidecar has this configuration";
                plaintext_findings.extend(plaintext.map(|error| Finding::failed(SUBJECT, "encrypted", &error, remedy)));
            }
            Err(error) => {
                let remedy = match error.kind {
                    Kind::NotFound | Kind::DataLoss => {
                        "restore the object from a backup or from an earlier version in the store"
                    }
                    _ if error.is_transient() => "fix the store first",
                    _ => "add the store or key that the segment was written with to the configuration",
                };
                findings.push(Finding::failed(SUBJECT, "readable", &error, remedy));
            }
        }
    }
    if findings.is_empty() {
        let detail = format!(
            "{} topics; opened {opened} segments (the first and last of each partition in each store)",
            topics.len()
        );
        findings.push(Finding::ok(SUBJECT, "readable", detail));
    }
    findings.extend(plaintext_findings);
    findings
}

/// Opens the first and last segment of each partition in each store. Returns the number of segments opened, and an
/// error for the first one that should be encrypted and is not.
async fn check_topic(node: &Node, name: &Topic) -> Result<(usize, Option<Error>)> {
    let mut sample = Vec::new();
    let topics = node.index.topics_named(name).await?;
    for (partition, view) in topics.iter().flat_map(|topic| &topic.partitions) {
        let mut first_and_last: BTreeMap<_, [&Entry; 2]> = BTreeMap::new();
        view.own_segments().for_each(|entry| first_and_last.entry(entry.store).or_insert([entry; 2])[1] = entry);
        sample.extend(first_and_last.into_values().flatten().map(|entry| (&partition.id, entry)));
    }
    sample.dedup();
    let open = async |(id, entry): (&PartitionId, &Entry)| {
        let envelope = node.archive.objects.envelope(id, entry).await?;
        let plaintext = node.archive.setup.check_encrypted(name, &envelope).context(id).err();
        envelope.unpack(id, &node.archive.setup.current().keys).map(|_| plaintext)
    };
    let opened: Vec<Option<Error>> = stream::iter(sample).map(open).buffered(PARALLEL_SEGMENTS).try_collect().await?;
    Ok((opened.len(), opened.into_iter().flatten().next()))
}
