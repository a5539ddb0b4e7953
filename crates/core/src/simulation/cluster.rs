//! The simulated sidecar processes, which crash and restart, and the calls that brokers make to them.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_common::error::{Error, Kind, Result};
use coldlog_format::{
    kafka::{ClusterId, LeaderEpoch, Offset, PartitionId, Topic, Uuid, batch::crc32c, epochs::Epochs},
    segment::{BrokerMetadata, IndexFiles, Keyring, Origin, SegmentKey},
};
use coldlog_store::{Location, StoreSettings};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    Bug,
    invariants::Environment,
    log::Log,
    random::{one_in, one_of, within},
    store::SimulatedStore,
};
use crate::{
    backup::mark_started,
    config::Config,
    index::{Archive, ArchiveSetup, Lineage, NamedStore, WriteRefusal},
    node::Node,
    policy::{DEFAULT_STORE, Pattern, Policies, Policy, Rule},
    upload::{LogSource, UploadFailure, UploadOutcome, UploadRequest, derived_key},
};

pub const STORES: [&str; 2] = [DEFAULT_STORE, "vault"];
/// The grace period of `gc` and of purges.
pub const GRACE: Duration = Duration::from_secs(24 * 3600);
/// The topic of a second cluster that is configured with this archive by mistake.
pub const FOREIGN_TOPIC: &str = "foreign";
/// The id of the cluster that owns the archive.
pub const OWNER: &str = "first-cluster";
const PROCESSES: usize = 3;

/// The processes and partitions of one run.
pub struct Cluster {
    pub environment: Arc<Environment>,
    /// The partition that a broker uploads through the Tiering API.
    pub api: PartitionId,
    /// The partition that Kafka uploads through the plugin.
    pub kafka: PartitionId,
    /// The compacted partition that `tier` uploads.
    pub compacted: PartitionId,
    /// The partition that backup processes follow.
    pub backed_up: PartitionId,
    has_retention: bool,
    keep_deleted: Duration,
    processes: Mutex<[Option<Arc<Process>>; PROCESSES]>,
}

pub struct Process {
    pub node: Node,
    /// Cancelled when the process crashes.
    crashed: CancellationToken,
}

impl Process {
    /// Runs a call in this process. Returns `None` if the process crashes before the call ends.
    pub async fn call<T>(&self, call: impl AsyncFnOnce(&Node) -> T) -> Option<T> {
        tokio::select! {
            biased;
            () = self.crashed.cancelled() => None,
            outcome = call(&self.node) => Some(outcome),
        }
    }
}

pub fn partition_of(topic: &str) -> PartitionId {
    PartitionId { topic: Topic::new(topic).unwrap(), topic_id: Uuid([1; 16]), number: 0 }
}

impl Cluster {
    pub async fn start(bug: Option<Bug>) -> Self {
        let cluster = Self {
            environment: Arc::new(Environment { bug, state: Mutex::default() }),
            api: partition_of("api"),
            kafka: partition_of("kafka"),
            compacted: partition_of("compacted"),
            backed_up: partition_of("backed-up"),
            has_retention: one_in(3),
            keep_deleted: one_of(&[0, 0, 20, 100_000].map(Duration::from_secs)),
            processes: Mutex::default(),
        };
        let archive = cluster.new_process().await.node.archive;
        archive.stores.create_archive().await.unwrap();
        archive.stores.add_store(&archive.setup.current().others[0]).await.unwrap();
        archive.admission.admit_writer(ClusterId::new(OWNER).ok().as_ref()).await.unwrap();
        mark_started(&archive).await.unwrap();
        cluster.partitions().iter().for_each(|id| cluster.environment.update_expected(id, |_| {}));
        cluster
    }

    pub fn partitions(&self) -> [&PartitionId; 4] {
        [&self.api, &self.kafka, &self.compacted, &self.backed_up]
    }

    /// Starts a process with a random policy. Policies differ between processes during a configuration rollout.
    pub async fn new_process(&self) -> Process {
        let crashed = CancellationToken::new();
        let named_store = |number: usize| {
            let store = SimulatedStore { environment: self.environment.clone(), number, crashed: crashed.clone() };
            Arc::new(NamedStore::new(STORES[number], Arc::new(store)))
        };
        let mut policy = Policy {
            store: one_of(&STORES).into(),
            zstd: one_in(4),
            keep_deleted: (!one_in(4)).then_some(self.keep_deleted),
            ..Policy::default()
        };
        policy.encryption_key = one_in(2).then(|| "old".into());
        policy.retention.bytes = self.has_retention.then_some(1500);
        let policies = Policies { rules: vec![Rule { pattern: Pattern::new("*").unwrap(), line: 1, policy }] };
        let setup = ArchiveSetup {
            default_settings: None,
            default: named_store(0),
            others: vec![named_store(1)],
            keys: Keyring::example(&[("old", 1), ("new", 2)]),
            policies,
        };
        let mut config = Config::with_store(StoreSettings::at(Location::Directory("unused".into())));
        config.cache.memory = one_of(&[1, 4000, 64 << 20]);
        config.upload.timeout = one_of(&[20, 900].map(Duration::from_secs));
        Process {
            node: Node::with_archive(Archive::new(setup, None), &config, Default::default(), None).await,
            crashed,
        }
    }

    /// Runs a call in a random process, restarting it first if it has crashed. Returns `None` if it crashes during the
    /// call.
    pub async fn call<T>(&self, call: impl AsyncFnOnce(&Node) -> T) -> Option<T> {
        let position = within(0..PROCESSES as i64) as usize;
        let running = self.processes.lock()[position].clone().filter(|process| !process.crashed.is_cancelled());
        let process = match running {
            Some(process) => process,
            None => {
                let process = Arc::new(self.new_process().await);
                self.processes.lock()[position].insert(process).clone()
            }
        };
        process.call(call).await
    }

    pub fn api_key(&self, log: &Log, offsets: Range<Offset>) -> SegmentKey {
        derived_key(&self.api, offsets.clone(), log.history().within(offsets).last().unwrap().epoch)
    }

    pub async fn upload(
        &self,
        node: &Node,
        origin: Origin,
        log: &Log,
        key: SegmentKey,
    ) -> Result<UploadOutcome, UploadFailure> {
        let id = if origin == Origin::Api { &self.api } else { &self.kafka };
        let copied = upload(node, id, Some(OWNER), origin, log, key).await;
        match &copied {
            Ok(_) => self.environment.update_expected(id, |expected| expected.stored.insert(key)),
            Err(failure) => self.check_error(&failure.error),
        }
        copied
    }

    pub async fn upload_for_second_cluster(&self) {
        let id = partition_of(FOREIGN_TOPIC);
        let mut log = Log::new();
        log.grow_to(Offset(3));
        let key = derived_key(&id, Offset::ZERO..Offset(3), LeaderEpoch::ZERO);
        let origin = one_of(&[Origin::Api, Origin::Plugin]);
        let cluster = (self.environment.bug != Some(Bug::SecondClusterSendsNoId)).then_some("second-cluster");
        let copied = self.call(async |node| upload(node, &id, cluster, origin, &log, key).await).await;
        self.environment
            .expect(!matches!(copied, Some(Ok(_))), || "the upload of a second cluster was acknowledged".into());
    }

    /// Returns the lineage that a new reader without an epoch history sees, or `None` if the call fails.
    pub async fn lineage_for_reader(&self, id: &PartitionId) -> Option<Arc<Lineage>> {
        let read = async |node: &Node| {
            let partition = node.index.partition(id);
            node.reader.lineage(&partition, partition.confirmed_view().await?, &Epochs::default()).await
        };
        self.checked(self.call(read).await)
    }

    /// Returns the value of a call that succeeded. If the call failed, checks that its error is permitted.
    pub fn checked<T>(&self, outcome: Option<Result<T>>) -> Option<T> {
        outcome?.inspect_err(|error| self.check_error(error)).ok()
    }

    /// Records a violation unless the error is permitted. The simulation's stores are undamaged and its callers are
    /// correct, so only errors that can occur under those conditions are permitted.
    pub fn check_error(&self, error: &Error) {
        tracing::debug!(%error, "a call failed");
        let refusal = error.source_as::<WriteRefusal>();
        let is_permitted = match error.kind {
            Kind::Refused => matches!(refusal, Some(WriteRefusal::Fenced | WriteRefusal::Deleted)),
            // The other replica may have closed a later segment.
            Kind::Conflict => refusal == Some(&WriteRefusal::EndsBeforeArchive),
            Kind::NotFound | Kind::OutOfRange => true,
            _ => error.is_transient(),
        };
        self.environment.expect(is_permitted, || format!("a call wrongly reported: {error}"));
    }
}

pub async fn upload(
    node: &Node,
    id: &PartitionId,
    cluster: Option<&str>,
    origin: Origin,
    log: &Log,
    key: SegmentKey,
) -> Result<UploadOutcome, UploadFailure> {
    let history = log.history().before(key.end);
    let bytes = Bytes::from(log.bytes(key.offsets()));
    let source = LogSource::stream(stream::iter([Ok(bytes.clone())]).boxed(), bytes.len() as u64, crc32c(&bytes));
    let epochs = history.within(key.offsets());
    let upload = UploadRequest {
        partition: node.index.partition(id),
        key,
        origin,
        cluster: cluster.map(|id| ClusterId::new(id).unwrap()),
        log_start: None,
        description: BrokerMetadata { epochs, history, broker_id: 1, indexes: IndexFiles::default() },
        max_timestamp: -1,
        leader_epoch: (origin == Origin::Api).then(|| log.epoch()),
        compacted: false,
    };
    node.uploader.copy(&upload, source).await
}
