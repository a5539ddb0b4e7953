//! Reads the text files that a broker keeps beside its segments: `leader-epoch-checkpoint`, the offset checkpoints,
//! `partition.metadata` and `meta.properties`. It also writes `leader-epoch-checkpoint`.

use std::{collections::BTreeMap, str::FromStr};

use coldlog_common::error::{Error, Kind, Result, bail};

use super::{
    ClusterId, Offset, Uuid,
    epochs::{EpochStart, Epochs},
};

/// Parses a `leader-epoch-checkpoint` file.
pub fn leader_epochs(text: &[u8]) -> Result<Epochs> {
    let entries = rows(text, |[epoch, start]| Ok(EpochStart { epoch: number(epoch)?, start: number(start)? }))?;
    Epochs::new(entries)
}

/// Returns the text of a `leader-epoch-checkpoint` file.
pub fn encode_leader_epochs(epochs: &Epochs) -> String {
    let rows: String = epochs.entries().iter().map(|entry| format!("{} {}\n", entry.epoch, entry.start)).collect();
    format!("0\n{}\n{rows}", epochs.entries().len())
}

/// Parses an offset checkpoint, such as `replication-offset-checkpoint`. The keys are partition directory names.
pub fn offsets(text: &[u8]) -> Result<BTreeMap<String, Offset>> {
    Ok(rows(text, |[topic, partition, offset]| Ok((format!("{topic}-{partition}"), number(offset)?)))?
        .into_iter()
        .collect())
}

/// Returns the topic id in a `partition.metadata` file.
pub fn topic_id(text: &[u8]) -> Result<Uuid> {
    match String::from_utf8_lossy(text).lines().find_map(|line| line.strip_prefix("topic_id:")) {
        Some(id) => Uuid::parse(id.trim()),
        None => bail!(Invalid, "the file has no topic_id line"),
    }
}

/// Returns the cluster id in a `meta.properties` file, which has none until the broker has joined a cluster.
pub fn cluster_id(text: &[u8]) -> Result<Option<ClusterId>> {
    let text = String::from_utf8_lossy(text);
    let value = text.lines().find_map(|line| line.trim().strip_prefix("cluster.id")?.trim_start().strip_prefix('='));
    // Java writes a backslash before the punctuation in a value.
    value.map(|value| ClusterId::new(&value.trim().replace('\\', ""))).transpose()
}

/// Parses a checkpoint: a version line, a count line, and that many lines of fields.
fn rows<const FIELDS: usize, T>(text: &[u8], parse: impl Fn([&str; FIELDS]) -> Result<T>) -> Result<Vec<T>> {
    let text = String::from_utf8_lossy(text);
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    // A broker creates the file empty, and fills it at its first checkpoint.
    let Some(version) = lines.next() else { return Ok(Vec::new()) };
    if version != "0" {
        bail!(Invalid, "the checkpoint's version is {version:?}, and only 0 is supported");
    }
    let declared: usize = number(lines.next().unwrap_or_default())?;
    let rows = lines
        .map(|line| match line.split_whitespace().collect::<Vec<_>>().try_into() {
            Ok(fields) => parse(fields),
            Err(_) => bail!(Invalid, "line {line:?} should have {FIELDS} fields"),
        })
        .collect::<Result<Vec<T>>>()?;
    if rows.len() != declared {
        bail!(Invalid, "the checkpoint declares {declared} entries but has {}", rows.len());
    }
    Ok(rows)
}

fn number<T: FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| Error::new(Kind::Invalid, format!("{text:?} is not a number")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kafka::fixtures::epochs;

    #[test]
    fn checkpoints_parse() {
        assert_eq!(leader_epochs(b"0\r\n2\r\n0 0\r\n3 17\r\n").unwrap(), epochs(&[(0, 0), (3, 17)]));
        assert_eq!(offsets(b"0\n1\na-b 2 99\n").unwrap()["a-b-2"], Offset(99));
        assert!(offsets(b"").unwrap().is_empty());
    }

    #[test]
    fn a_truncated_checkpoint_is_an_error() {
        assert!(offsets(b"0\n2\na 0 5\n").is_err());
        assert!(leader_epochs(b"0\n1\n4").is_err());
    }
}
