//! Checks at startup that a sidecar's stores hold the right archive, and retries while they are unavailable.

use std::{fs, path::PathBuf, time::Duration};

use coldlog_common::error::{Error, Kind, Result};
use coldlog_format::{kafka::Uuid, segment::layout};
use futures::future::try_join_all;

use super::SidecarMonitor;
use crate::index::NamedStore;

const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// The local file in which a sidecar remembers the id of its archive, so that it refuses to serve a different one.
pub struct ArchiveIdFile(pub PathBuf);

impl ArchiveIdFile {
    /// Returns the remembered id, or `None` if the file is missing or invalid.
    pub fn read(&self) -> Option<Uuid> {
        Uuid::from_hex(fs::read_to_string(&self.0).ok()?.trim())
    }

    fn write(&self, id: Uuid) {
        if self.read() != Some(id)
            && let Err(error) = fs::write(&self.0, id.hex() + "\n")
        {
            tracing::warn!(%error, "cannot save the archive's id in the data dir");
        }
    }
}

/// The checks that a sidecar makes of its archive when it starts.
pub struct Startup<'a> {
    /// The sidecar that is starting.
    pub monitor: &'a SidecarMonitor,
    /// The file that remembers the archive between runs.
    pub archive_id_file: ArchiveIdFile,
    /// True if the archive should be created in any store that has none.
    pub create: bool,
}

impl Startup<'_> {
    /// Checks that every store belongs to the expected archive, and that the archive belongs to the broker's cluster.
    pub async fn check_archive(&self) -> Result<()> {
        let node = &self.monitor.node;
        let archive = &node.archive;
        let read_id = async {
            if self.create {
                archive.stores.create_archive().await?;
            }
            archive.stores.check_marker().await
        };
        match read_id.await {
            Ok(id) => self.archive_id_file.write(id),
            Err(error) if error.kind == Kind::Refused && self.archive_id_file.read().is_some() => {
                let file = self.archive_id_file.0.display();
                return Err(Error::new(Kind::Refused, format!("{error} (to serve another archive, delete {file})")));
            }
            Err(error) => return Err(error),
        }
        let cluster = self.monitor.broker.cluster_id(None).await?;
        if let Err(error) = archive.admission.list_facts().await?.check_cluster(cluster.as_ref()) {
            // A broker with no topics may be waiting for `restore-cluster`, which needs its sidecar.
            return Err(if self.monitor.broker.is_empty().await { error.with_kind(Kind::Unavailable) } else { error });
        }
        // A sidecar with the wrong rules or keys can still serve the broker's reads, so this is not fatal.
        if let Err(error) = archive.admission.admit_writer(cluster.as_ref()).await {
            tracing::error!(%error, "this sidecar cannot upload or delete");
        }
        let check_store = async |store: &NamedStore| match store.store.read(layout::MARKER).await {
            // A transient error does not stop the sidecar from starting. An expired credential for one store must not
            // stop the topics that use the other stores.
            Err(error) if error.kind != Kind::NotFound => {
                Err(error.with_kind(Kind::Unavailable).context(format_args!("store `{}`", store.name)))
            }
            _ => node.check_or_add_store(store, self.create).await,
        };
        let setup = archive.setup.current();
        let check_stores = try_join_all(setup.others.iter().map(|store| check_store(store)));
        tokio::try_join!(check_stores, archive.stores.check_distinct(&setup)).map(drop)
    }

    /// Repeats `check_archive` until it passes, and logs each failure. `outcome` is the result of the first check.
    pub async fn retry_until_usable(&self, mut outcome: Result<()>) {
        while let Err(error) = outcome {
            tracing::error!(%error, "cannot use the archive; requests that need it will fail until this is fixed");
            tokio::time::sleep(RETRY_INTERVAL).await;
            outcome = self.check_archive().await;
        }
    }
}
