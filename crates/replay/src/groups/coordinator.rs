//! The group coordinator's state, its timers, and the check of which node coordinates a group.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kafka_protocol::{
    ResponseError,
    messages::{FindCoordinatorRequest, FindCoordinatorResponse},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    group::Group,
    offset_store::{GroupKey, OffsetStore},
};
use crate::{
    archive_reader::ArchiveReader,
    error_code::{KafkaResult, error_code},
    metrics::ReplayMetrics,
    nodes::{Broker, Nodes},
    permissions::Permissions,
};

const TIMER_INTERVAL: Duration = Duration::from_millis(100);
const MAX_NAME_BYTES: usize = 1024;
/// The `key_type` of a FindCoordinator request for a group. The other type is for transactions.
const GROUP_KEY_TYPE: i8 = 0;

/// Handles the requests of the consumer groups that this node coordinates.
pub struct Coordinator {
    /// The groups that have members or pending members, by name.
    pub(super) active: Mutex<HashMap<String, Group>>,
    pub(super) offset_store: Arc<OffsetStore>,
    pub(super) archive: Arc<ArchiveReader>,
    pub(super) metrics: Arc<ReplayMetrics>,
    nodes: Arc<Nodes>,
}

impl Coordinator {
    pub fn new(
        offset_store: Arc<OffsetStore>,
        archive: Arc<ArchiveReader>,
        nodes: Arc<Nodes>,
        metrics: Arc<ReplayMetrics>,
    ) -> Self {
        Self { active: Mutex::default(), offset_store, archive, metrics, nodes }
    }

    /// Returns the number of members in all groups.
    pub fn member_count(&self) -> usize {
        self.active.lock().values().map(|group| group.members.len()).sum()
    }

    /// Applies every group's timeouts, and drops the groups that become empty. It never returns.
    pub async fn run_timers(&self) {
        loop {
            tokio::time::sleep(TIMER_INTERVAL).await;
            let now = Instant::now();
            self.active.lock().retain(|_, group| {
                group.advance(now);
                !group.is_empty()
            });
        }
    }

    pub fn find_coordinator(
        &self,
        permissions: &Permissions,
        request: FindCoordinatorRequest,
    ) -> FindCoordinatorResponse {
        let allowed = match request.key_type {
            GROUP_KEY_TYPE => check_name(permissions, &request.key),
            _ => Err(ResponseError::TransactionalIdAuthorizationFailed),
        };
        let response =
            FindCoordinatorResponse::default().with_error_code(error_code(&allowed)).with_error_message(None);
        let Broker { id, address } = self.nodes.for_hash(GroupKey::of(&request.key).hash());
        match allowed {
            Ok(()) => response.with_node_id(id).with_host(address.host.clone().into()).with_port(address.port.into()),
            Err(_) => response.with_node_id((-1).into()).with_port(-1),
        }
    }

    /// Calls `action` on an active group, under the lock.
    pub(super) fn with_group<T>(
        &self,
        name: &str,
        action: impl FnOnce(&mut Group) -> KafkaResult<T>,
    ) -> KafkaResult<T> {
        action(self.active.lock().get_mut(name).ok_or(ResponseError::UnknownMemberId)?)
    }

    /// Returns true if this node is the group's coordinator.
    pub(super) fn coordinates(&self, key: GroupKey) -> bool {
        self.nodes.for_hash(key.hash()) == self.nodes.local()
    }

    /// Checks that the client may use a group, and that this node coordinates it.
    pub(super) fn check_group(&self, permissions: &Permissions, name: &str) -> KafkaResult<()> {
        check_name(permissions, name)?;
        if self.coordinates(GroupKey::of(name)) { Ok(()) } else { Err(ResponseError::NotCoordinator) }
    }
}

fn check_name(permissions: &Permissions, name: &str) -> KafkaResult<()> {
    match name.len() {
        _ if !permissions.may_use_group(name) => Err(ResponseError::GroupAuthorizationFailed),
        1..=MAX_NAME_BYTES => Ok(()),
        _ => Err(ResponseError::InvalidGroupId),
    }
}
