//! Notices an unclean election that has removed a whole leader epoch from a partition that only `tier` archives.
//!
//! A replica that copied a cleaned log can lack an epoch too, and only its batch headers tell the two apart. Reading
//! those can take minutes, so it is done apart from the recording of the broker's other facts.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use coldlog_common::{
    error::{Context, Result},
    runtime::blocking,
};
use coldlog_format::kafka::{PartitionId, Uuid};
use tokio::time::{Instant, sleep};

use super::{Complaint, broker::Broker};
use crate::{index::BrokerState, log_dir, node::Node, upload::tier::is_uncleaned};

/// The time between two scans of one log.
const SCAN_INTERVAL: Duration = Duration::from_secs(60);

/// Scans each log whose history would replace archived records, if that log was never cleaned.
pub(super) async fn record_lost_epochs(broker: &Broker, node: &Node) {
    let mut complaint = Complaint::default();
    let mut scanned_at: BTreeMap<PartitionId, Instant> = BTreeMap::new();
    loop {
        sleep(node.control.settings().interval).await;
        scanned_at.retain(|_, at| at.elapsed() < SCAN_INTERVAL);
        for (id, state, path) in broker.replicas_on_disk() {
            let view = node.index.partition(&id).known();
            let if_uncleaned = BrokerState { is_uncleaned: true, ..state.clone() };
            let is_in_doubt = if_uncleaned.missing_facts(&view, None) != state.missing_facts(&view, None);
            if is_in_doubt && id.topic_id != Uuid::ZERO && !scanned_at.contains_key(&id) {
                let failure = record_if_uncleaned(node, path).await.context(&id).err();
                complaint.note(node, "cannot record the broker's leader epochs", failure);
                scanned_at.insert(id, Instant::now());
            }
        }
    }
}

async fn record_if_uncleaned(node: &Node, path: PathBuf) -> Result<()> {
    let uncleaned = blocking(move || Ok(log_dir::discover(&[path]).0.into_iter().find(is_uncleaned))).await?;
    let Some(dir) = uncleaned.filter(|dir| dir.id.topic_id != Uuid::ZERO) else { return Ok(()) };
    node.archive.admit_writer(dir.cluster.as_ref()).await?;
    let state = BrokerState { is_uncleaned: true, ..BrokerState::of(dir.history) };
    node.index.partition(&dir.id).record_broker_state(&state, None).await
}
