//! A sidecar's view of the restore that is open for its cluster.

use std::{sync::Arc, time::Duration};

use coldlog_common::error::{Result, bail};
use coldlog_format::kafka::{ClusterId, PartitionId, Uuid};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::{BrokerProgress, RestoreRequest, Restores};
use crate::{
    index::{Index, Partition},
    node::Node,
};

/// How long a lookup waits for a new topic's history to be attached. Kafka's own retry would take 30 s.
const ATTACHMENT_WAIT: Duration = Duration::from_secs(15);
const ATTACHMENT_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The open restore requests, and this broker's progress with them.
#[derive(Default)]
pub struct PendingRestores {
    requests: Mutex<Vec<Arc<OpenRestore>>>,
    published: Mutex<Option<(Uuid, BrokerProgress)>>,
}

/// An open request, with the index of the archive that it restores from.
pub struct OpenRestore {
    /// The request.
    pub request: RestoreRequest,
    source: tokio::sync::OnceCell<Index>,
}

impl OpenRestore {
    /// Returns the index of the archive that the request restores from.
    pub(super) async fn source(&self, node: &Node) -> Result<&Index> {
        let open = async || Ok(Index::with_bundles(node.archive.or_other(self.request.from.as_deref()).await?));
        self.source.get_or_try_init(open).await
    }
}

impl PendingRestores {
    /// Returns the request that is open for this cluster, as of the last poll for control commands.
    pub async fn current(&self, node: &Node, cluster: Option<&ClusterId>) -> Result<Option<Arc<OpenRestore>>> {
        let ids = node.control.open_restores().await?;
        let mut requests = self.requests.lock().await;
        for closed in requests.extract_if(.., |open| !ids.contains(&open.request.id)) {
            closed.source.get().inspect(|index| index.archive.objects.bundles.forget());
        }
        for id in ids {
            if requests.iter().all(|open| open.request.id != id) {
                let request = Restores(&node.archive).read(id).await?;
                requests.extend(request.map(|request| Arc::new(OpenRestore { request, source: Default::default() })));
            }
        }
        Ok(requests.iter().find(|open| cluster.is_none_or(|cluster| open.request.cluster == *cluster)).cloned())
    }

    /// Stores the broker's progress, if it has changed.
    pub async fn publish(&self, node: &Node, id: Uuid, broker: i32, progress: BrokerProgress) -> Result<()> {
        let mut published = self.published.lock().await;
        let current = Some((id, progress.clone()));
        if *published != current {
            Restores(&node.archive).write_progress(id, broker, progress).await?;
            *published = current;
        }
        Ok(())
    }

    /// Waits until a partition that is being restored has its history attached. Returns at once for any other.
    pub async fn await_attachment(
        &self,
        node: &Node,
        cluster: Option<ClusterId>,
        partition: &Arc<Partition>,
    ) -> Result<()> {
        let is_settled = || {
            let view = partition.cached_view();
            view.has_attachment() || view.plugin_segments().next().is_some()
        };
        if is_settled() {
            return Ok(());
        }
        let PartitionId { topic, topic_id, number } = &partition.id;
        let awaits_attachment = |open: &Arc<OpenRestore>| {
            let restored = open.request.topics.iter().find(|it| it.name == *topic && it.source_id != *topic_id);
            let planned = restored.and_then(|restored| restored.partitions.get(*number as usize));
            planned.is_some_and(|planned| planned.attachment.is_some())
        };
        // A request for another cluster was abandoned, and must not stop this one's topics of the same name.
        if !self.current(node, cluster.as_ref()).await?.as_ref().is_some_and(awaits_attachment) {
            return Ok(());
        }
        let deadline = Instant::now() + ATTACHMENT_WAIT;
        while Instant::now() < deadline {
            partition.confirmed_view().await?;
            if is_settled() {
                return Ok(());
            }
            sleep(ATTACHMENT_POLL_INTERVAL).await;
        }
        bail!(
            Unavailable,
            "{} is being restored, and has no history yet; run `coldlog restore-cluster` again",
            partition.id
        )
    }
}
