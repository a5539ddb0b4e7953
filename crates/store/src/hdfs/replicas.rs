//! Checks that a closed file would survive the loss of one DataNode. A file with a replication factor of 1 needs only
//! one replica.
//!
//! A successful close does not prove this. HDFS closes a file once each block has `dfs.namenode.replication.min`
//! replicas, which is 1 by default.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use coldlog_common::error::{Error, Kind, Result};
use hdfs_native::Client;

use super::{library_log, metadata::file_status};

const REQUIRED_REPLICAS: u64 = 2;
/// The cell size of Hadoop's built-in erasure coding policies.
const BUILT_IN_CELL_BYTES: u64 = 1 << 20;
const FIRST_DELAY: Duration = Duration::from_millis(2);
const MAX_DELAY: Duration = Duration::from_millis(500);

struct Block {
    bytes: u64,
    /// The number of DataNodes that have reported a complete replica, or a complete part of an erasure-coded block.
    data_nodes: u64,
}

/// Waits up to `limit` for every block of a non-empty file to have enough replicas. This polls, because DataNodes
/// report a replica to the NameNode shortly after they acknowledge it to the writer.
pub async fn wait_for_redundancy(client: Client, path: String, limit: Duration) -> Result<()> {
    let delays = ExponentialBuilder::new()
        .with_min_delay(FIRST_DELAY)
        .with_max_delay(MAX_DELAY)
        .with_total_delay(Some(limit))
        .without_max_times();
    (|| check_redundancy(&client, &path))
        .retry(delays)
        .when(|error: &Error| error.is_transient() && !error.is_throttled())
        .await
}

async fn check_redundancy(client: &Client, path: &str) -> Result<()> {
    let reply = library_log::block_locations(client, path).await?.unwrap_or_default();
    let unreadable = || {
        Error::new(
            Kind::Refused,
            "cannot count the file's replicas; build coldlog with the hdfs-native version in its Cargo.lock",
        )
    };
    let blocks = parse_blocks(&reply).ok_or_else(unreadable)?;
    if let Some((_, policy)) = reply.split_once("ec_policy: Some(") {
        let (data_parts, cell_bytes) = parse_coding_policy(policy).ok_or_else(unreadable)?;
        for block in &blocks {
            // A block needs as many erasure-coded parts as hold its data, plus one. A short block has fewer parts that
            // hold data.
            let required = block.bytes.div_ceil(cell_bytes.max(1)).min(data_parts) + 1;
            if block.data_nodes < required {
                return Err(too_few(block.data_nodes, required, "erasure-coded parts"));
            }
        }
        return Ok(());
    }
    let fewest = blocks.iter().map(|block| block.data_nodes).min().unwrap_or(0);
    if fewest >= REQUIRED_REPLICAS {
        return Ok(());
    }
    let replication = file_status(client, path).await?.and_then(|file| file.replication);
    let required = replication.map_or(REQUIRED_REPLICAS, u64::from).clamp(1, REQUIRED_REPLICAS);
    if fewest < required { Err(too_few(fewest, required, "replicas")) } else { Ok(()) }
}

fn too_few(found: u64, required: u64, unit: &str) -> Error {
    Error::new(Kind::Unavailable, format!("a block has only {found} of the {required} {unit} that a write needs"))
        .with_advice(
            "bring back the DataNodes that `hdfs dfsadmin -report` shows as dead or full, or on a cluster with one \
             DataNode set dfs.replication to 1 on the NameNode",
        )
}

/// Parses the blocks in a logged `getBlockLocations` reply. Returns `None` if the reply does not have the expected
/// form.
fn parse_blocks(reply: &str) -> Option<Vec<Block>> {
    let parse = |text: &str| {
        let is_corrupt = text.contains("corrupt: true");
        let data_nodes = if is_corrupt { 0 } else { text.matches("DatanodeInfoProto {").count() as u64 };
        Some(Block { bytes: number_after(text, "num_bytes: Some(")?, data_nodes })
    };
    let blocks: Vec<Block> = reply.split("LocatedBlockProto {").skip(1).map(parse).collect::<Option<_>>()?;
    (!blocks.is_empty()).then_some(blocks)
}

/// Returns an erasure coding policy's number of data parts and its cell size. For a built-in policy, the NameNode sends
/// only the id.
fn parse_coding_policy(policy: &str) -> Option<(u64, u64)> {
    if let Some(data_parts) = number_after(policy, "data_units: ") {
        return Some((data_parts, number_after(policy, "cell_size: Some(")?));
    }
    let data_parts = match number_after(policy, " id: ")? {
        1 | 3 => 6,
        2 => 3,
        4 => 2,
        5 => 10,
        _ => return None,
    };
    Some((data_parts, BUILT_IN_CELL_BYTES))
}

fn number_after(text: &str, label: &str) -> Option<u64> {
    text.split_once(label)?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}
