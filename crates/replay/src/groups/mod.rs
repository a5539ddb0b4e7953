//! Consumer groups, by the classic protocol. Members are known in memory only, and join again after a restart.

mod commits;
mod group;
mod growth;
mod inspection;
mod ledger;
mod membership;

use std::{collections::HashMap, sync::Arc, time::Duration};

use coldlog_core::index::Archive;
use coldlog_format::kafka::Uuid;
use coldlog_store::Store;
use kafka_protocol::{
    ResponseError,
    messages::{FindCoordinatorRequest, FindCoordinatorResponse},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::{
    group::Group,
    ledger::{GroupKey, Ledgers},
};
use super::{Answer, Endpoint, code_of, login::Permit};

const TICK: Duration = Duration::from_millis(100);
const MAX_NAME_BYTES: usize = 1024;
const GROUP_COORDINATOR: i8 = 0;

pub struct Groups {
    /// Those with members.
    active: Mutex<HashMap<String, Group>>,
    ledgers: Arc<Ledgers>,
}

impl Groups {
    pub fn new(archive: Arc<Archive>, archive_id: Uuid, own_store: Option<Arc<dyn Store>>) -> Self {
        Self { active: Mutex::default(), ledgers: Ledgers::new(archive, archive_id, own_store) }
    }

    pub fn members(&self) -> usize {
        self.active.lock().values().map(|group| group.members.len()).sum()
    }

    pub async fn keep_time(&self) {
        loop {
            tokio::time::sleep(TICK).await;
            let now = Instant::now();
            self.active.lock().retain(|_, group| {
                group.advance(now);
                !group.is_over()
            });
        }
    }

    fn with<T>(&self, name: &str, act: impl FnOnce(&mut Group) -> Answer<T>) -> Answer<T> {
        act(self.active.lock().get_mut(name).ok_or(ResponseError::UnknownMemberId)?)
    }
}

fn check_name(permit: &Permit, name: &str) -> Answer<()> {
    match name.len() {
        _ if !permit.includes_group(name) => Err(ResponseError::GroupAuthorizationFailed),
        1..=MAX_NAME_BYTES => Ok(()),
        _ => Err(ResponseError::InvalidGroupId),
    }
}

impl Endpoint {
    pub fn find_coordinator(&self, permit: &Permit, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
        let allowed = match request.key_type {
            GROUP_COORDINATOR => check_name(permit, &request.key),
            _ => Err(ResponseError::TransactionalIdAuthorizationFailed),
        };
        let response = FindCoordinatorResponse::default().with_error_code(code_of(&allowed)).with_error_message(None);
        let (id, node) = self.settings.nodes.at(GroupKey::of(&request.key).hash());
        match allowed {
            Ok(()) => response.with_node_id(id).with_host(node.host.clone().into()).with_port(node.port.into()),
            Err(_) => response.with_node_id((-1).into()).with_port(-1),
        }
    }

    fn coordinates(&self, key: GroupKey) -> bool {
        self.settings.nodes.at(key.hash()) == self.settings.nodes.own()
    }

    fn check_group(&self, permit: &Permit, name: &str) -> Answer<()> {
        check_name(permit, name)?;
        if self.coordinates(GroupKey::of(name)) { Ok(()) } else { Err(ResponseError::NotCoordinator) }
    }
}
