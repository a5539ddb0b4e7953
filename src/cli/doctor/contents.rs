//! Checks that the configuration still has the stores and keys that the archive needs.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};

use super::Finding;
use crate::{
    config::Config,
    error::{About, Kind, Result},
    kafka::Topic,
    node::Node,
    segment::Entry,
};

const PARALLEL_TOPICS: usize = 8;

pub fn keys_and_rules(config: &Config) -> Vec<Finding> {
    const SUBJECT: &str = "configuration";
    let keys = &config.keys.0;
    let check_key = |(name, key)| match keys
        .iter()
        .take_while(|(other, _)| *other != name)
        .find(|(_, other)| *other == key)
    {
        Some((other, _)) => {
            let detail = format!("`{name}` has the same bytes as `{other}`");
            Finding::warning(SUBJECT, "key", detail, "to retire a key, make the next with `openssl rand -base64 32`")
        }
        None => Finding::ok(SUBJECT, "key", format!("`{name}` is a 256-bit key")),
    };
    let rule = |warning| Finding::warning(SUBJECT, "rule", warning, "change, move or remove the rule");
    keys.iter().map(check_key).chain(config.policies.warnings().into_values().map(rule)).collect()
}

pub async fn check(node: &Node) -> Vec<Finding> {
    const SUBJECT: &str = "archive";
    if let Err(error) = node.archive.check_distinct(&node.archive.setup()).await {
        return vec![Finding::failed(SUBJECT, "stores", &error, "see docs/stores.md, on moving a whole store")];
    }
    let topics = match node.index.topic_names().await {
        Ok(topics) => topics,
        Err(error) => return vec![Finding::failed(SUBJECT, "index", &error, super::remedy::for_store("list", &error))],
    };
    let checks = stream::iter(&topics).map(|topic| async move { check_topic(node, topic).await.about(topic) });
    let (mut opened, mut findings, mut checks) = (0, Vec::new(), checks.buffered(PARALLEL_TOPICS));
    while let Some(checked) = checks.next().await {
        match checked {
            Ok(count) => opened += count,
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
    findings
}

async fn check_topic(node: &Node, name: &Topic) -> Result<usize> {
    let mut opened = 0;
    for (partition, view) in node.index.topics_named(name).await?.iter().flat_map(|topic| &topic.partitions) {
        let mut ends: BTreeMap<_, [&Entry; 2]> = BTreeMap::new();
        view.live().for_each(|entry| ends.entry(entry.store).or_insert([entry; 2])[1] = entry);
        let mut sample: Vec<&Entry> = ends.into_values().flatten().collect();
        sample.dedup();
        for entry in sample {
            node.archive.envelope(&partition.id, entry).await?.open(&partition.id, &node.archive.setup().keys)?;
            opened += 1;
        }
    }
    Ok(opened)
}
