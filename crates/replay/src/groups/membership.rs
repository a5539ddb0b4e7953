//! Handles JoinGroup, SyncGroup, Heartbeat and LeaveGroup requests.

use std::{ops::RangeInclusive, time::Duration};

use bytes::Bytes;
use kafka_protocol::{
    ResponseError,
    messages::{
        HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest,
        LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse, join_group_response::JoinGroupResponseMember,
        leave_group_response::MemberResponse,
    },
};
use tokio::time::Instant;

use super::{
    Coordinator,
    group::{ClientInfo, Group, JoinResult, JoinedMember, MemberIdentity, MemberProfile, PendingReply, Protocol},
};
use crate::{
    error_code::{KafkaResult, error_code},
    metrics::RefusalCause,
    permissions::Permissions,
};

/// The limit on the memory of all groups' members together.
const MAX_MEMBERSHIP_BYTES: usize = 32 << 20;
const MAX_PROTOCOLS: usize = 32;
const SESSION_TIMEOUTS_MS: RangeInclusive<i32> = 1_000..=1_800_000;
/// From this version of JoinGroup, a new member first gets its id and then joins with it. A client that keeps timing
/// out and retrying therefore leaves no abandoned members behind.
const FIRST_VERSION_REQUIRING_MEMBER_ID: i16 = 4;
const FIRST_VERSION_WITH_BATCHED_LEAVE: i16 = 3;

/// Waits for a group's reply. A member that is removed while it waits is told to rejoin.
async fn await_reply<T>(pending: KafkaResult<PendingReply<T>>) -> KafkaResult<T> {
    pending?.await.unwrap_or(Err(ResponseError::RebalanceInProgress))
}

impl Coordinator {
    /// Adds or updates a member, and responds when the next generation begins.
    pub async fn join_group(
        &self,
        permissions: &Permissions,
        request: JoinGroupRequest,
        client: ClientInfo,
        version: i16,
    ) -> JoinGroupResponse {
        let member_id = match &*request.member_id {
            "" => format!("{}-{:032x}", &client.id[..client.id.floor_char_boundary(200)], rand::random::<u128>()),
            known => known.to_owned(),
        };
        let pending = self.join(permissions, request, &member_id, client, version);
        let joined = await_reply(pending).await;
        let response = JoinGroupResponse::default().with_error_code(error_code(&joined)).with_generation_id(-1);
        match joined {
            Ok(JoinResult { generation, protocol, leader, members }) => {
                let members = members.into_iter().map(|JoinedMember { id, instance_id, metadata }| {
                    let member = JoinGroupResponseMember::default().with_member_id(id.into()).with_metadata(metadata);
                    member.with_group_instance_id(instance_id.map(Into::into))
                });
                response
                    .with_generation_id(generation)
                    .with_protocol_name(Some(protocol.into()))
                    .with_leader(leader.into())
                    .with_member_id(member_id.into())
                    .with_members(members.collect())
            }
            Err(ResponseError::MemberIdRequired) => response.with_member_id(member_id.into()),
            Err(_) => response,
        }
    }

    fn join(
        &self,
        permissions: &Permissions,
        request: JoinGroupRequest,
        member_id: &str,
        client: ClientInfo,
        version: i16,
    ) -> KafkaResult<PendingReply<JoinResult>> {
        self.check_group(permissions, &request.group_id)?;
        if !SESSION_TIMEOUTS_MS.contains(&request.session_timeout_ms) {
            return Err(ResponseError::InvalidSessionTimeout);
        }
        if request.protocols.len() > MAX_PROTOCOLS {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        let timeout = |ms: i32| Duration::from_millis(if ms > 0 { ms } else { request.session_timeout_ms } as u64);
        let profile = MemberProfile {
            instance_id: request.group_instance_id.as_deref().map(Into::into),
            client,
            protocol_type: request.protocol_type.to_string(),
            // The metadata is copied, because a slice would keep the whole frame in memory.
            protocols: request
                .protocols
                .iter()
                .map(|protocol| Protocol {
                    name: protocol.name.to_string(),
                    metadata: Bytes::copy_from_slice(&protocol.metadata),
                })
                .collect(),
            session_timeout: timeout(request.session_timeout_ms),
            rebalance_timeout: timeout(request.rebalance_timeout_ms),
        };
        self.check_memory_limit(profile.bytes())?;
        let mut groups = self.active.lock();
        let now = Instant::now();
        let group = groups.entry(request.group_id.to_string()).or_default();
        if request.member_id.is_empty() {
            group.add_pending_member(member_id.into(), now + profile.session_timeout);
            if version >= FIRST_VERSION_REQUIRING_MEMBER_ID && profile.instance_id.is_none() {
                return Err(ResponseError::MemberIdRequired);
            }
        }
        group.join(member_id, profile, now)
    }

    fn check_memory_limit(&self, bytes: usize) -> KafkaResult<()> {
        if self.active.lock().values().map(Group::bytes).sum::<usize>() + bytes <= MAX_MEMBERSHIP_BYTES {
            return Ok(());
        }
        self.metrics.refuse(
            RefusalCause::Limit,
            format_args!(
                "refused a group request: the members of all groups have reached the limit of {} MiB; add nodes",
                MAX_MEMBERSHIP_BYTES >> 20
            ),
        );
        Err(ResponseError::GroupMaxSizeReached)
    }

    /// Responds with the member's assignment, once the group's leader has sent all assignments.
    pub async fn sync_group(&self, permissions: &Permissions, request: SyncGroupRequest) -> SyncGroupResponse {
        let pending = self.sync(permissions, request);
        let assignment = await_reply(pending).await;
        SyncGroupResponse::default()
            .with_error_code(error_code(&assignment))
            .with_assignment(assignment.unwrap_or_default())
    }

    fn sync(&self, permissions: &Permissions, request: SyncGroupRequest) -> KafkaResult<PendingReply<Bytes>> {
        self.check_group(permissions, &request.group_id)?;
        self.check_memory_limit(request.assignments.iter().map(|member| member.assignment.len()).sum())?;
        let instance_id = request.group_instance_id.as_deref();
        let generation = request.generation_id;
        let identity = MemberIdentity { member_id: &request.member_id, instance_id, generation };
        let assignments = request
            .assignments
            .iter()
            .map(|member| (member.member_id.to_string(), Bytes::copy_from_slice(&member.assignment)));
        self.with_group(&request.group_id, |group| group.sync(identity, assignments.collect(), Instant::now()))
    }

    pub fn heartbeat(&self, permissions: &Permissions, request: HeartbeatRequest) -> HeartbeatResponse {
        let instance_id = request.group_instance_id.as_deref();
        let generation = request.generation_id;
        let identity = MemberIdentity { member_id: &request.member_id, instance_id, generation };
        let heartbeat = || self.with_group(&request.group_id, |group| group.heartbeat(identity, Instant::now()));
        HeartbeatResponse::default()
            .with_error_code(error_code(&self.check_group(permissions, &request.group_id).and_then(|()| heartbeat())))
    }

    pub fn leave_group(
        &self,
        permissions: &Permissions,
        request: LeaveGroupRequest,
        version: i16,
    ) -> LeaveGroupResponse {
        let leave = |id: &str, instance_id: Option<&str>| {
            error_code(&self.with_group(&request.group_id, |group| group.leave(id, instance_id, Instant::now())))
        };
        let members = request.members.iter().map(|member| {
            MemberResponse::default()
                .with_error_code(leave(&member.member_id, member.group_instance_id.as_deref()))
                .with_member_id(member.member_id.clone())
                .with_group_instance_id(member.group_instance_id.clone())
        });
        match self.check_group(permissions, &request.group_id) {
            Err(error) => LeaveGroupResponse::default().with_error_code(error.code()),
            Ok(()) if version >= FIRST_VERSION_WITH_BATCHED_LEAVE => {
                LeaveGroupResponse::default().with_members(members.collect())
            }
            Ok(()) => LeaveGroupResponse::default().with_error_code(leave(&request.member_id, None)),
        }
    }
}
