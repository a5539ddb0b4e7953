//! The processes, which crash and start again, and the calls that brokers make on them.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    Bug,
    chance::{one_in, one_of, within},
    log::Log,
    promises::World,
    store::SimulatedStore,
};
use crate::{
    config::Config,
    error::{Kind, Result},
    index::{Archive, Setup, Site},
    kafka::{PartitionId, Topic, Uuid, batch::crc32c},
    node::Node,
    policy::{DEFAULT_STORE, Pattern, Policies, Policy, Rule},
    segment::{Description, IndexFiles, Keyring, Origin, SegmentKey},
    store::{Location, StoreSettings},
    upload::{Copied, Failure, Source, Upload, derived_key},
};

pub const STORES: [&str; 2] = [DEFAULT_STORE, "vault"];
pub const GRACE: Duration = Duration::from_secs(24 * 3600);
const PROCESSES: usize = 3;

pub struct Cluster {
    pub world: Arc<World>,
    /// Tiered by a broker through the API.
    pub api: PartitionId,
    /// Tiered by Kafka's plugin.
    pub kafka: PartitionId,
    /// Retention cannot know of an unclean election until its epoch is archived, so a run has one or the other.
    pub has_retention: bool,
    keep_deleted: Duration,
    processes: Mutex<[Option<Arc<Process>>; PROCESSES]>,
}

pub struct Process {
    pub node: Node,
    life: CancellationToken,
}

pub fn partition_of(topic: &str) -> PartitionId {
    PartitionId { topic: Topic::new(topic).unwrap(), topic_id: Uuid([1; 16]), number: 0 }
}

impl Cluster {
    pub async fn start(bug: Option<Bug>) -> Self {
        let cluster = Self {
            world: Arc::new(World { bug, state: Mutex::default() }),
            api: partition_of("api"),
            kafka: partition_of("kafka"),
            has_retention: one_in(3),
            keep_deleted: one_of(&[0, 0, 20, 100_000].map(Duration::from_secs)),
            processes: Mutex::default(),
        };
        let archive = cluster.new_process().await.node.archive;
        archive.create().await.unwrap();
        archive.create_site(&archive.setup().others[0]).await.unwrap();
        cluster.world.tell(&cluster.api, |_| {});
        cluster.world.tell(&cluster.kafka, |_| {});
        cluster
    }

    /// Each has a policy of its own, as while a change of configuration is rolled out.
    pub async fn new_process(&self) -> Process {
        let life = CancellationToken::new();
        let site = |number: usize| {
            let store = SimulatedStore { world: self.world.clone(), number, life: life.clone() };
            Arc::new(Site::new(STORES[number], Arc::new(store)))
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
        let setup = Setup {
            default: site(0),
            others: vec![site(1)],
            keys: Keyring::example(&[("old", 1), ("new", 2)]),
            policies,
        };
        let mut config = Config::with_store(StoreSettings::at(Location::Directory("unused".into())));
        config.cache.memory = one_of(&[1, 4000, 64 << 20]);
        config.upload.timeout = one_of(&[20, 900].map(Duration::from_secs));
        Process { node: Node::around(Archive::new(setup, None), &config, Default::default(), None).await, life }
    }

    /// Runs a call on any process. None if that crashes meanwhile.
    pub async fn call<T>(&self, call: impl AsyncFnOnce(&Node) -> T) -> Option<T> {
        let at = within(0..PROCESSES as i64) as usize;
        let running = self.processes.lock()[at].clone().filter(|process| !process.life.is_cancelled());
        let process = match running {
            Some(process) => process,
            None => {
                let process = Arc::new(self.new_process().await);
                self.processes.lock()[at].insert(process).clone()
            }
        };
        tokio::select! {
            biased;
            () = process.life.cancelled() => None,
            outcome = call(&process.node) => Some(outcome),
        }
    }

    pub fn api_key(&self, log: &Log, offsets: Range<i64>) -> SegmentKey {
        derived_key(&self.api, offsets.clone(), log.history().within(offsets).last().unwrap().epoch)
    }

    pub async fn upload(&self, node: &Node, origin: Origin, log: &Log, key: SegmentKey) -> Result<Copied, Failure> {
        let (id, history) =
            (if origin == Origin::Api { &self.api } else { &self.kafka }, log.history().before(key.end));
        let bytes = Bytes::from(log.bytes(key.offsets()));
        let source = Source::stream(stream::iter([Ok(bytes.clone())]).boxed(), bytes.len() as u64, crc32c(&bytes));
        let upload = Upload {
            partition: node.index.partition(id),
            key,
            origin,
            description: Description {
                epochs: history.within(key.offsets()),
                history,
                broker_id: 1,
                indexes: IndexFiles::default(),
            },
            max_timestamp: -1,
            leader_epoch: (origin == Origin::Api).then(|| log.epoch()),
            compacted: false,
        };
        let copied = node.uploader.copy(&upload, source).await;
        match &copied {
            Ok(_) => self.world.tell(id, |told| told.stored.insert(key)),
            Err(failure) => self.check_error(&failure.error),
        }
        copied
    }

    /// Nothing is ever damaged and no caller is ever wrong, so only some errors can be true.
    pub fn check_error(&self, error: &crate::error::Error) {
        let text = error.to_string();
        let is_possible = match error.kind {
            Kind::Refused => text.contains("is fenced") || text.contains("was deleted"),
            Kind::NotFound | Kind::OutOfRange => true,
            _ => error.is_transient(),
        };
        self.world.expect(is_possible, || format!("a call wrongly said: {error}"));
    }
}
